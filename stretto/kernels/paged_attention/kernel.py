"""Decode attention: rotary, the cache write, attention and the merge of split keys in one launch."""

import triton
import triton.language as tl

from stretto.kernels import runtime
from stretto.kernels.attention.kernel import LOWEST, attend_tile
from stretto.kernels.overlap import start_next_kernel, wait_for_inputs
from stretto.kernels.rotary.kernel import load_angles, load_rotated

LOG2_E = tl.constexpr(runtime.LOG2_E)


@triton.jit
def find_keys(PAGES, PLACES, lineage, key, live, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr):
    """The offsets of a row's keys in the cache, for the first head."""
    if PLACES is not None:
        key = tl.load(PLACES + lineage + key, live & (lineage >= 0), key)
    return (tl.load(PAGES + key // PAGE, live, 0).to(tl.int64) * KV_HEADS * PAGE + key % PAGE) * SIZE


@triton.jit
def load_tile(
    KEYS, VALUES, PAGES, PLACES, lineage, first, oldest, end, in_size,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """The keys and values from `first` on, and which of them lie in [oldest, end). The others are not read."""
    key = first + tl.arange(0, TILE)
    live = (key >= oldest) & (key < end)
    if ALIGNED and TILE <= PAGE and PLACES is None:  # one run of memory, which pipelines better
        offsets = find_keys(PAGES, None, 0, first, True, KV_HEADS, SIZE, PAGE) + tl.arange(0, TILE) * SIZE
    else:
        offsets = find_keys(PAGES, PLACES, lineage, key, live, KV_HEADS, SIZE, PAGE)
    mask = live[:, None] & in_size
    return tl.load(KEYS + offsets[:, None], mask, 0.0), tl.load(VALUES + offsets[:, None], mask, 0.0), live[None, :]


@triton.jit
def load_bias(NO_DISTANCE, distance, live, REACH: tl.constexpr):
    """NO_DISTANCE: [queries, 1] points at the middle of each head's relative biases. Distances are negative."""
    return tl.load(NO_DISTANCE + tl.minimum(tl.maximum(distance, -REACH), 0), live, 0.0).to(tl.float32) * LOG2_E


@triton.jit
def merge_splits(PARTS, LSE, splits, GROUP: tl.constexpr, MEMBERS: tl.constexpr, BLOCK: tl.constexpr):
    """Average PARTS: [splits, GROUP, BLOCK] by the weights exp2(LSE), always in one order, so repeats are bit-equal."""
    AT_ONCE: tl.constexpr = max(min(4096 // (MEMBERS * BLOCK), 16), 1)
    member, lane = tl.arange(0, MEMBERS)[None, :], tl.arange(0, BLOCK)[None, None, :]
    acc = tl.zeros((MEMBERS, BLOCK), tl.float32)
    top, total = tl.full((MEMBERS,), LOWEST, tl.float32), tl.zeros((MEMBERS,), tl.float32)
    for first in range(0, splits, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)[:, None]
        at, live = split * GROUP + member, (split < splits) & (member < GROUP)
        lse = tl.load(LSE + at, live, LOWEST, cache_modifier=".cg")  # written by other multiprocessors: skip L1
        parts = tl.load(PARTS + at[:, :, None] * BLOCK + lane, live[:, :, None], 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(lse, 0))
        weights, shrink = tl.exp2(lse - new_top[None, :]), tl.exp2(top - new_top)
        acc = acc * shrink[:, None] + tl.sum(parts * weights[:, :, None], 0)
        top, total = new_top, total * shrink + tl.sum(weights, 0)
    return acc / total[:, None]


@triton.jit(do_not_specialize=["STARTS", "LENGTHS", "PAGES", "LINEAGES"])
def decode_kernel(
    QKV, KEYS, VALUES, STARTS, LENGTHS, PAGES, LINEAGES, PLACES, TABLE, QUERY_GAIN, KEY_GAIN, RELATIVE_BIAS,
    OUT, PARTS, LSE, ARRIVALS, row_stride, head_stride, size_stride, scale, eps, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, PRECISION: tl.constexpr,
    MEMBERS: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr, LEAD: tl.constexpr, MIN_SPAN: tl.constexpr,
    REACH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program takes the GROUP query heads of one key head, against one span of the row's earlier keys.

    The spans follow the row's length, so one captured launch suits every length. The first LEAD keys of a span load
    before the wait. The new token never passes through the cache: it seeds the first span's softmax.
    """
    start_next_kernel(OVERLAP)
    unit, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, kv_head = unit // KV_HEADS, unit % KV_HEADS
    length, lineage = tl.load(LENGTHS + row), 0 if PLACES is None else tl.load(LINEAGES + row)
    PAGES += tl.load(STARTS + row)
    position = tl.maximum(length - 1, 0)
    oldest = 0 if window is None else tl.maximum(length - window, 0)
    begin = oldest // TILE * TILE
    span = tl.maximum(tl.cdiv(position - begin, tl.num_programs(1) * TILE) * TILE, MIN_SPAN)
    splits = tl.maximum(tl.cdiv(position - begin, span), 1)
    if split >= splits:
        return  # the first split always stays, and waits on behalf of the kernel
    first = begin + split * span
    end = tl.minimum(first + span, position)

    lane = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    in_size = lane < SIZE
    KEYS += kv_head * PAGE * SIZE + lane
    VALUES += kv_head * PAGE * SIZE + lane
    if LEAD > 0:
        lead_k, lead_v, in_lead = load_tile(
            KEYS, VALUES, PAGES, PLACES, lineage, first, oldest, end, in_size, KV_HEADS, SIZE, PAGE, LEAD, False
        )
    cos, sin = load_angles(TABLE, position, lane, SIZE)
    stores = (split == 0) & (length > 0)
    slot = find_keys(PAGES, PLACES, lineage, position, stores, KV_HEADS, SIZE, PAGE)
    wait_for_inputs(OVERLAP)

    ROTATE: tl.constexpr = TABLE is not None
    QUERIES: tl.constexpr = max(MEMBERS, 16)  # the tensor cores' least tile
    member = tl.arange(0, QUERIES)[:, None]
    q_at = QKV + row * row_stride + (kv_head * GROUP + member) * head_stride
    k_at = QKV + row * row_stride + (KV_HEADS * GROUP + kv_head) * head_stride
    # q comes last: its move to the tensor cores' layout has a barrier, which later loads would queue behind.
    v = tl.load(k_at + tl.full((), KV_HEADS, tl.int64) * head_stride + lane * size_stride, in_size, 0.0)
    k = load_rotated(k_at, size_stride, lane, in_size, KEY_GAIN, eps, cos, sin, SIZE, ROTATE)
    q = load_rotated(q_at, size_stride, lane, (member < GROUP) & in_size, QUERY_GAIN, eps, cos, sin, SIZE, ROTATE)
    tl.store(KEYS + slot, k, stores & in_size)
    tl.store(VALUES + slot, v, stores & in_size)

    top = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale
    BIASED: tl.constexpr = RELATIVE_BIAS is not None
    if BIASED:
        RELATIVE_BIAS += (kv_head * GROUP + member) * (2 * REACH + 1) + REACH
        top += tl.sum(load_bias(RELATIVE_BIAS, 0, member < GROUP, REACH), 1)
    top = tl.where(split == 0, top, LOWEST)
    total = tl.where(split == 0, tl.exp2(top - top), 0.0)  # 1, or NaN if the score is
    acc = total[:, None] * v.to(tl.float32)
    if LEAD > 0:
        lead_distance = first - position + tl.arange(0, LEAD)[None, :]
        lead_bias = load_bias(RELATIVE_BIAS, lead_distance, member < GROUP, REACH) if BIASED else None
        acc, top, total = attend_tile(q, lead_k, lead_v, in_lead, acc, top, total, scale, PRECISION, lead_bias)
    for start in range(first + LEAD, end, TILE):
        tile_k, tile_v, in_tile = load_tile(
            KEYS, VALUES, PAGES, PLACES, lineage, start, oldest, end, in_size, KV_HEADS, SIZE, PAGE, TILE, True
        )
        distance = start - position + tl.arange(0, TILE)[None, :]
        bias = load_bias(RELATIVE_BIAS, distance, member < GROUP, REACH) if BIASED else None
        acc, top, total = attend_tile(q, tile_k, tile_v, in_tile, acc, top, total, scale, PRECISION, bias)
    out = tl.where(length > 0, acc / total[:, None], 0.0)

    OUT += unit * GROUP * SIZE + lane
    if splits == 1:
        tl.store(OUT + member * SIZE, out, (member < GROUP) & in_size)
    elif PARTS is not None:
        PARTS += unit * tl.num_programs(1) * GROUP * BLOCK
        LSE += unit * tl.num_programs(1) * GROUP
        tl.store(PARTS + (split * GROUP + member) * BLOCK + lane, out, member < GROUP)
        tl.store(LSE + split * GROUP + member, (top + tl.log2(total))[:, None], member < GROUP)
        # The last program to arrive merges. None waits for another, so the grid need not be co-resident.
        tl.debug_barrier()
        if tl.atomic_add(ARRIVALS + unit, 1, sem="acq_rel") == splits - 1:
            tl.store(ARRIVALS + unit, 0)
            merged = tl.arange(0, MEMBERS)[:, None]
            whole = merge_splits(PARTS, LSE, splits, GROUP, MEMBERS, BLOCK)
            tl.store(OUT + merged * SIZE, whole, (merged < GROUP) & in_size)
