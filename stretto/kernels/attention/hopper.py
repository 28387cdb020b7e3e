# mypy: ignore-errors
"""The forward pass on Hopper, in Gluon: one key tile's softmax runs while the tensor cores multiply the tile before.

It takes 16-bit inputs that TMA can load, with lengths, a window and causality, but no mask, bias, dropout or pages.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from stretto.kernels.attention.forward import store_statistics
from stretto.kernels.attention.kernel import EXTENTS, LOWEST, locate, padded, split_program
from stretto.kernels.attention.scoring import allowed_in, span_of

# Gluon's names move between versions.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
meet = getattr(gl, "barrier", None) or gl.thread_barrier

# Every tile is a multiple of 128 bytes wide, which is the widest swizzle.
SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)


def descriptor(x, shape, strides, block):
    return TensorDescriptor(x, shape, strides, block, SWIZZLED)


@triton.constexpr_function
def product_layout(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@triton.constexpr_function
def row_layout(columns):
    """16 bytes of a row a thread."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.jit
def make_ring(X, STAGES: gl.constexpr):
    """A power of two of buffers for tiles of X, each with a barrier whose phase flips when a tile has arrived."""
    buffers = gl.allocate_shared_memory(X.dtype, [STAGES, 1, 1, X.block_type.shape[2], X.block_type.shape[3]], X.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(arrived.index(slot), count=1)
    return buffers, arrived


@gluon.jit
def retire(ring):
    """Barriers must be invalidated before their memory holds anything else."""
    _, arrived = ring
    SLOTS: gl.constexpr = arrived.shape[0]
    for slot in gl.static_range(SLOTS):
        mbarrier.invalidate(arrived.index(slot))


@gluon.jit
def fetch(X, ring, side, last, visit, visits):
    """Start to load the tile that is `visit` tiles before the one at row `last`, if so many are visited."""
    buffers, arrived = ring
    slot = visit & (buffers.shape[0] - 1)
    mbarrier.expect(arrived.index(slot), X.block_type.nbytes, pred=visit < visits)
    at = [side.batch, side.head, side.start + last - visit * X.block_type.shape[2], 0]
    async_load(X, at, arrived.index(slot), buffers.index(slot), pred=visit < visits)


@gluon.jit
def receive(ring, visit):
    buffers, arrived = ring
    slot, lap = visit & (buffers.shape[0] - 1), visit // buffers.shape[0]
    mbarrier.wait(arrived.index(slot), lap & 1)
    return buffers.index(slot).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def soften(scores, top, total, scoring, queries, keys, query, start, FORM: gl.constexpr, EDGE: gl.constexpr):
    """One step of the online softmax: the weights, the factor for the sum so far, and the new top and total."""
    if EDGE:
        key = start + gl.arange(0, FORM.step, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(allowed_in(scoring, queries, keys, query[:, None], key[None, :], FORM), scores, -float("inf"))
    new_top = gl.maximum(top, gl.max(scores, 1) * scoring.scale)
    weights, shrink = gl.exp2(scores * scoring.scale - new_top[:, None]), gl.exp2(top - new_top)
    return weights, shrink, new_top, total * shrink + gl.sum(weights, 1)


@gluon.jit
def scale_rows(acc, factor):
    return acc * gl.convert_layout(factor, gl.SliceLayout(1, acc.type.layout))[:, None]


@gluon.jit
def clear_overhang(v, rows):
    """Zero all but the first `rows`. TMA loads what follows a sequence, and a weight of 0 would not cancel a NaN."""
    LAYOUT: gl.constexpr = row_layout(v.shape[1])
    row = gl.arange(0, v.shape[0], gl.SliceLayout(1, LAYOUT))
    values = v.load(LAYOUT)
    v.store(gl.where(row[:, None] < rows, values, gl.zeros_like(values)))
    fence_async_shared()
    meet()


@gluon.jit
def sweep(
    Q, K, V, scoring, queries, keys, first, query, span, acc, top, total, FORM: gl.constexpr, STAGES: gl.constexpr
):
    """Fold every tile of the span, which is not empty, into the softmax.

    The last tile is visited first, and always masked. No other can reach past the end of the sequence.
    """
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(operand_index=0, parent=acc.type.layout, k_width=2)
    begin, inner_begin, inner_end, end = span
    visits, last = end - begin, (end - 1) * FORM.step
    q_ring, k_ring, v_ring = make_ring(Q, 1), make_ring(K, STAGES), make_ring(V, STAGES)
    fence_async_shared()
    fetch(Q, q_ring, queries, first, 0, visits)
    for ahead in gl.static_range(STAGES):
        fetch(K, k_ring, keys, last, ahead, visits)
        fetch(V, v_ring, keys, last, ahead, visits)

    zeros = gl.zeros([FORM.tile, FORM.step], gl.float32, product_layout(FORM.step))
    q = receive(q_ring, 0)
    scores = warpgroup_mma(q, receive(k_ring, 0).permute((1, 0)), zeros, use_acc=False)
    fetch(K, k_ring, keys, last, STAGES, visits)
    p, shrink, top, total = soften(scores, top, total, scoring, queries, keys, query, last, FORM, True)
    weights = gl.convert_layout(p.to(Q.dtype), WEIGHTS)
    if FORM.ragged and last + FORM.step > keys.length:
        clear_overhang(receive(v_ring, 0), keys.length - last)

    bounds = (1, gl.maximum(end - inner_end, 1), gl.maximum(end - inner_begin, 1), visits)
    # The parts are the diagonal, the inner tiles and the window's edge.
    for PART in gl.static_range(1 if scoring.ahead is None else 0, 2 if scoring.behind is None else 3):
        for visit in range(bounds[PART], bounds[PART + 1]):
            k = receive(k_ring, visit).permute((1, 0))
            next_scores = warpgroup_mma(q, k, zeros, use_acc=False, is_async=True)
            acc = scale_rows(acc, shrink)
            next_acc = warpgroup_mma(weights, receive(v_ring, visit - 1), acc, is_async=True)
            scores, start = warpgroup_mma_wait(1, deps=[next_scores]), last - visit * FORM.step
            fetch(K, k_ring, keys, last, visit + STAGES, visits)
            p, shrink, top, total = soften(scores, top, total, scoring, queries, keys, query, start, FORM, PART != 1)
            receive(q_ring, 0)  # passes at once. Its branch keeps ptxas from moving the next wait above the softmax
            acc, weights, p = warpgroup_mma_wait(0, deps=[next_acc, weights, p])  # the product reads `weights` till now
            weights = gl.convert_layout(p.to(Q.dtype), WEIGHTS)
            fetch(V, v_ring, keys, last, visit - 1 + STAGES, visits)
    acc = warpgroup_mma(weights, receive(v_ring, visits - 1), scale_rows(acc, shrink))
    retire(q_ring)
    retire(k_ring)
    retire(v_ring)
    return acc, top, total


@gluon.jit(do_not_specialize=EXTENTS)
def hopper_kernel(
    OUT, out_strides, Q, K, V, statistics,
    QUERY_STARTS, QUERY_LENGTHS, KEY_STARTS, KEY_LENGTHS, query_rows, key_rows, scoring, tiles,
    STAGES: gl.constexpr, FORM: gl.constexpr,
):  # fmt: skip
    """A program, which is one warp group, takes 64 of one head's queries. Q, K and V are descriptors."""
    BLOCK: gl.constexpr = padded(FORM.value_size)
    ROWS: gl.constexpr = gl.SliceLayout(1, product_layout(FORM.step))
    sequence, head, tile = split_program(tiles, FORM.heads)
    first = (tiles - 1 - tile) * FORM.tile
    queries = locate(QUERY_STARTS, QUERY_LENGTHS, query_rows, sequence, head)
    keys = locate(KEY_STARTS, KEY_LENGTHS, key_rows, sequence, head // FORM.group)
    owned = queries.length if FORM.packed else query_rows
    if first >= owned:
        return
    query, span = first + gl.arange(0, FORM.tile, ROWS), span_of(scoring, queries, keys, first, FORM)
    acc = gl.zeros([FORM.tile, BLOCK], gl.float32, product_layout(BLOCK))
    top, total = gl.full([FORM.tile], LOWEST, gl.float32, ROWS), gl.zeros([FORM.tile], gl.float32, ROWS)
    if span[0] < span[3]:
        acc, top, total = sweep(Q, K, V, scoring, queries, keys, first, query, span, acc, top, total, FORM, STAGES)
    store_statistics(statistics, queries, query, top, total, FORM)

    STORED: gl.constexpr = row_layout(BLOCK)
    out = gl.convert_layout(scale_rows(acc, 1 / gl.where(total == 0, 1.0, total)).to(Q.dtype), STORED)
    row = first + gl.arange(0, FORM.tile, gl.SliceLayout(1, STORED))[:, None]
    lane = gl.arange(0, BLOCK, gl.SliceLayout(0, STORED))[None, :]
    OUT += queries.batch.to(gl.int64) * out_strides[0] + head.to(gl.int64) * out_strides[1]
    at = OUT + (queries.start + row).to(gl.int64) * out_strides[2] + lane
    gl.store(at, gl.where(row < queries.length, out, gl.zeros_like(out)), (row < owned) & (lane < FORM.value_size))
