"""Logits are [outer, classes, inner] with any strides, and each pair of an outer and an inner index is a row.

A row's loss is the sum over classes of `demand * -log softmax`. A class's demand is its weight times its smoothed
target probability, and the row's `mass` is the sum of its demands. STATISTICS: [5, rows] holds each row's loss, its
share of the mean's denominator, its largest logit, the log of its sum of exponentials after that, and its mass.
"""

import triton
import triton.language as tl

from stretto.kernels.primitives import load_tile


@triton.jit
def _locate(tile, inners, ROWS: tl.constexpr):
    tiles = tl.cdiv(inners, ROWS)
    return tile // tiles, tile % tiles * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _class_weight(WEIGHT, column, live):
    return tl.where(live, 1.0 if WEIGHT is None else tl.load(WEIGHT + column, live, 0.0).to(tl.float32), 0.0)


@triton.jit
def _load_label(LABELS, row, in_rows, ignore_index, CLASSES: tl.constexpr):
    """Each row's class, whether it counts, and whether it counts but is no class."""
    label = tl.load(LABELS + row, in_rows, 0).to(tl.int64)
    counts = in_rows & (label != ignore_index)
    return label, counts, counts & ((label < 0) | (label >= CLASSES))


@triton.jit
def _spread_demand(PROBABILITIES, row_stride, class_stride, inner, column, live, weight, smoothing, CLASSES):
    """The demand of each class, less what a label adds to its own."""
    share = 0.0 if smoothing is None else smoothing / CLASSES
    if PROBABILITIES is not None:
        share += _unsmoothed(smoothing) * load_tile(PROBABILITIES, row_stride, class_stride, inner, column, live)
    return share * weight


@triton.jit
def _unsmoothed(smoothing):
    return 1.0 if smoothing is None else 1 - smoothing


@triton.jit(do_not_specialize=["ignore_index", "rows"])
def cross_entropy_kernel(
    X, LABELS, PROBABILITIES, WEIGHT, STATISTICS, rows, inners, outer_stride, class_stride, inner_stride,
    p_outer_stride, p_class_stride, p_inner_stride, ignore_index, smoothing,
    CLASSES: tl.constexpr, STORED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program reads ROWS rows once, with a running maximum. It may read STORED columns, which keeps loads wide."""
    SPREAD: tl.constexpr = PROBABILITIES is not None or smoothing is not None
    outer, inner = _locate(tl.program_id(0).to(tl.int64), inners, ROWS)
    in_rows, row = inner < inners, outer * inners + inner
    X += outer * outer_stride
    if PROBABILITIES is not None:
        PROBABILITIES += outer * p_outer_stride

    top = tl.full((ROWS, 1), -3.4028234663852886e38, tl.float32)  # finite, so that a block of -inf adds nothing
    total = tl.zeros((ROWS, 1), tl.float32)
    mass = tl.zeros((ROWS, 1), tl.float32)
    gap = tl.zeros((ROWS, 1), tl.float32)  # the sum of demand * (top - logit)
    for first in range(0, CLASSES, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        in_classes, live = column < CLASSES, in_rows & (column < STORED)
        x = tl.where(in_classes, load_tile(X, inner_stride, class_stride, inner, column, live), float("-inf"))
        new_top = tl.maximum(top, tl.max(x, 1, keep_dims=True))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top), 1, keep_dims=True)
        if SPREAD:
            weight = _class_weight(WEIGHT, column, in_classes)
            demand = _spread_demand(
                PROBABILITIES, p_inner_stride, p_class_stride, inner, column, live, weight, smoothing, CLASSES
            )
            gap += tl.where(mass == 0, 0.0, mass * (new_top - top))
            gap += tl.sum(tl.where(in_classes, demand * (new_top - x), 0.0), 1, keep_dims=True)
            mass += tl.sum(demand, 1, keep_dims=True)
        top = new_top

    log_total = tl.log(total)
    loss, share = gap + mass * log_total, 1.0
    if LABELS is not None:
        label, counts, bad = _load_label(LABELS, row, in_rows, ignore_index, CLASSES)
        tl.device_assert(~bad, "cross_entropy: a target is out of bounds")
        share = _class_weight(WEIGHT, label, counts & ~bad)
        demand = share * _unsmoothed(smoothing)
        loss += demand * (top - load_tile(X, inner_stride, class_stride, inner, label, counts & ~bad) + log_total)
        loss = tl.where(bad, float("nan"), tl.where(counts, loss, 0.0))
        mass = tl.where(bad, float("nan"), mass + demand)
    rows = rows.to(tl.int64)
    tl.store(STATISTICS + row, loss, in_rows)
    tl.store(STATISTICS + rows + row, share, in_rows)
    tl.store(STATISTICS + 2 * rows + row, top, in_rows)
    tl.store(STATISTICS + 3 * rows + row, log_total, in_rows)
    tl.store(STATISTICS + 4 * rows + row, mass, in_rows)


@triton.jit(do_not_specialize=["ignore_index", "rows"])
def cross_entropy_backward_kernel(
    X, LABELS, PROBABILITIES, WEIGHT, STATISTICS, DLOSS, DX, DPROBABILITIES, rows, inners,
    outer_stride, class_stride, inner_stride, p_outer_stride, p_class_stride, p_inner_stride,
    dx_outer_stride, dx_class_stride, dx_inner_stride, dloss_stride, ignore_index, smoothing,
    CLASSES: tl.constexpr, STORED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one tile. DX may be X itself, DPROBABILITIES has DX's strides, and a DLOSS of None is 1."""
    blocks: tl.constexpr = (CLASSES + BLOCK - 1) // BLOCK
    program, rows = tl.program_id(0).to(tl.int64), rows.to(tl.int64)
    outer, inner = _locate(program // blocks, inners, ROWS)
    in_rows, row = inner < inners, outer * inners + inner
    column = program % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = in_rows & (column < STORED)
    if PROBABILITIES is not None:
        PROBABILITIES += outer * p_outer_stride

    x = load_tile(X + outer * outer_stride, inner_stride, class_stride, inner, column, live)
    log_softmax = x - tl.load(STATISTICS + 2 * rows + row, in_rows) - tl.load(STATISTICS + 3 * rows + row, in_rows)
    dloss = 1.0 if DLOSS is None else tl.load(DLOSS + row * dloss_stride, in_rows).to(tl.float32)
    dx = tl.load(STATISTICS + 4 * rows + row, in_rows) * tl.exp(log_softmax)
    at = outer * dx_outer_stride + inner * dx_inner_stride + column * dx_class_stride
    if PROBABILITIES is not None or smoothing is not None:
        weight = _class_weight(WEIGHT, column, column < CLASSES)
        dx -= _spread_demand(
            PROBABILITIES, p_inner_stride, p_class_stride, inner, column, live, weight, smoothing, CLASSES
        )
        if DPROBABILITIES is not None:
            tl.store(DPROBABILITIES + at, -log_softmax * weight * _unsmoothed(smoothing) * dloss, live)
    if LABELS is None:
        dx *= dloss
    else:
        label, counts, _ = _load_label(LABELS, row, in_rows, ignore_index, CLASSES)
        demand = tl.load(STATISTICS + rows + row, in_rows) * _unsmoothed(smoothing)
        dx = tl.where(counts, tl.where(column == label, dx - demand, dx) * dloss, 0.0)
    tl.store(DX + at, dx, live)
