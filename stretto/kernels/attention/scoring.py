# mypy: ignore-errors
"""Which keys a query sees, what is added to their scores, and which weights dropout keeps.

`query` and `key` are indices that broadcast against each other, so one function serves a tile and its transpose.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from stretto.kernels.primitives import INTERPRETED, LOG2_E

DEEPEST = tl.constexpr(-2e38)  # a finite mask value is raised to this, which stays above LOWEST in base 2
SURVEY_TILE = tl.constexpr(64)  # a multiple of the own tile of every plan that has a mask


class Scoring(NamedTuple):
    """One kernel argument. What a call does not use is None, and compiles to nothing."""

    scale: float
    behind: int | None  # how far before its own position a query sees, and how far after
    ahead: int | None
    SLOPES: object  # [heads]
    TABLE: object  # [heads, 2 * radius + 1]
    radius: int | None
    SEED: object
    dropout: float | None
    MASK: object = None  # [batch / sharers, mask_heads, mask_queries, mask_keys]
    SPANS: object = None  # [batch / sharers, mask_heads, 2, tiles, 4], from the survey
    sharers: int | None = None
    mask_heads: int | None = None
    mask_queries: int | None = None
    mask_keys: int | None = None
    mask_batch_stride: int | None = None
    mask_head_stride: int | None = None
    mask_query_stride: int | None = None  # this and the next are None along a broadcast dimension
    mask_key_stride: int | None = None


@triton.jit
def past_of(queries, keys, FORM: tl.constexpr):
    """Query i is at position `past + i` among the keys."""
    return keys.length - queries.length if FORM.bottom_right else 0


@triton.jit
def load_mask(scoring, entry, head, query, key):
    """Along a broadcast dimension the result has size 1. It is 0 outside the mask."""
    at = scoring.MASK + entry.to(tl.int64) * scoring.mask_batch_stride + head.to(tl.int64) * scoring.mask_head_stride
    at, live = at + tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)
    if scoring.mask_query_stride is not None:
        at, live = at + query.to(tl.int64) * scoring.mask_query_stride, query < scoring.mask_queries
    if scoring.mask_key_stride is not None:
        at, live = at + key.to(tl.int64) * scoring.mask_key_stride, live & (key >= 0) & (key < scoring.mask_keys)
    return tl.load(at, live, 0)


@triton.jit
def mask_of(scoring, queries, query, key):
    return load_mask(scoring, queries.sequence // scoring.sharers, queries.head % scoring.mask_heads, query, key)


@triton.jit
def visible_range(scoring, queries, keys, own, FORM: tl.constexpr, OF_KEYS: tl.constexpr):
    """The keys [low, high) that query number `own` may see or, OF_KEYS, the queries that may see that key."""
    past = past_of(queries, keys, FORM)
    position, low, high = (own - past, 0, queries.length) if OF_KEYS else (own + past, 0, keys.length)
    before = scoring.ahead if OF_KEYS else scoring.behind
    after = scoring.behind if OF_KEYS else scoring.ahead
    if before is not None:
        low = tl.maximum(position - before, 0)
    if after is not None:
        high = tl.minimum(position + 1 + after, high)
    return low, high


@triton.jit
def allowed_in(scoring, queries, keys, query, key, FORM: tl.constexpr, OF_KEYS: tl.constexpr = False):
    """Asked only of edge tiles. A program's own rows are not checked against their length: they are dropped later."""
    low, high = visible_range(scoring, queries, keys, key if OF_KEYS else query, FORM, OF_KEYS)
    other = query if OF_KEYS else key
    allowed = other < high
    if (scoring.ahead if OF_KEYS else scoring.behind) is not None:
        allowed &= other >= low
    if scoring.MASK is not None and not FORM.additive:
        allowed &= mask_of(scoring, queries, query, key) != 0
    return allowed


@triton.jit
def look_up(at):
    """Each thread reads its own scores' entries. `tl.load` would stage a whole tile of them in shared memory."""
    if INTERPRETED:
        return tl.load(at).to(tl.float32)
    else:
        WIDE: tl.constexpr = at.dtype.element_ty.primitive_bitwidth == 32
        bits = tl.inline_asm_elementwise(
            "ld.global.nc.b32 $0, [$1];" if WIDE else "ld.global.nc.b16 $0, [$1];", "=r,l" if WIDE else "=h,l",
            [at.to(tl.int64)], tl.int32 if WIDE else tl.int16, is_pure=True, pack=1,
        )  # fmt: skip
        return bits.to(at.dtype.element_ty, bitcast=True).to(tl.float32)


@triton.jit
def bias_in(scoring, queries, keys, query, key, FORM: tl.constexpr, EDGE: tl.constexpr):
    """In base 2. The mask is 0 throughout inner tiles, so only edge tiles read it."""
    offset = key - (past_of(queries, keys, FORM) + query)
    bias = 0.0
    if scoring.SLOPES is not None:
        bias -= tl.load(scoring.SLOPES + queries.head).to(tl.float32) * LOG2_E * tl.abs(offset).to(tl.float32)
    if scoring.TABLE is not None:
        middle = scoring.TABLE + queries.head.to(tl.int64) * (2 * scoring.radius + 1) + scoring.radius
        bias += look_up(middle + tl.minimum(tl.maximum(offset, -scoring.radius), scoring.radius)) * LOG2_E
    if EDGE and FORM.additive:
        added = mask_of(scoring, queries, query, key).to(tl.float32)
        bias += tl.where((added < DEEPEST) & (added > -float("inf")), DEEPEST, added) * LOG2_E
    return bias


@triton.jit
def salts_of(scoring, queries, FORM: tl.constexpr):
    """Two Philox words for each head of each sequence."""
    if scoring.SEED is None:
        return 0, 0
    else:
        words = tl.randint4x(tl.load(scoring.SEED), queries.sequence * FORM.heads + queries.head)
        return words[0], words[1]


@triton.jit
def kept_in(scoring, salts, query, key):
    """Philox for each weight would cost several times the softmax. This squares a mix of two Weyl sequences."""
    bits = (query.to(tl.uint32) * 0x9E3779B1 + salts[0]) ^ (key.to(tl.uint32) * 0x85EBCA6B + salts[1])
    return bits * bits >= tl.minimum(tl.cast(scoring.dropout, tl.float32) * 4294967296.0, 4294967040.0).to(tl.uint32)


@triton.jit
def boost_of(scoring):
    """What the kept weights are multiplied by."""
    if scoring.SEED is None:
        return 1.0
    else:
        share = 1 - tl.cast(scoring.dropout, tl.float32)
        return tl.where(share > 0, 1 / share, 0.0)


@triton.jit
def span_offset(scoring, entry, head, first, rows, OF_KEYS: tl.constexpr):
    slot = (entry.to(tl.int64) * scoring.mask_heads + head) * 2 + OF_KEYS
    return (slot * tl.cdiv(rows, SURVEY_TILE) + first // SURVEY_TILE) * 4


@triton.jit
def span_of(scoring, queries, keys, first, FORM: tl.constexpr, OF_KEYS: tl.constexpr = False):
    """The key tiles that the tile of queries at `first` must visit or, OF_KEYS, the other way about.

    They run from `begin` to `end`. The inner ones, from `inner_begin` to `inner_end`, need no mask of any kind.
    """
    begin, inner_end = visible_range(scoring, queries, keys, first, FORM, OF_KEYS)
    inner_begin, end = visible_range(scoring, queries, keys, first + FORM.tile - 1, FORM, OF_KEYS)
    end = tl.where(first < (keys.length if OF_KEYS else queries.length), end, 0)
    if scoring.SPANS is not None:
        tl.static_assert(SURVEY_TILE % FORM.tile == 0, "a masked plan's tile must lie within one of the survey's")
        entry, head = queries.sequence // scoring.sharers, queries.head % scoring.mask_heads
        SPAN = scoring.SPANS + span_offset(scoring, entry, head, first, tl.maximum(queries.rows, keys.rows), OF_KEYS)
        begin, inner_begin = tl.maximum(begin, tl.load(SPAN)), tl.maximum(inner_begin, tl.load(SPAN + 1))
        inner_end, end = tl.minimum(inner_end, tl.load(SPAN + 2)), tl.minimum(end, tl.load(SPAN + 3))
    elif scoring.MASK is not None:
        inner_end = 0
    begin = begin // FORM.step
    end = tl.maximum(tl.cdiv(end, FORM.step), begin)
    inner_begin = tl.minimum(tl.cdiv(inner_begin, FORM.step), end)
    return begin, inner_begin, tl.maximum(tl.minimum(inner_end // FORM.step, end), inner_begin), end


@triton.jit
def count_tiles(span, EDGE: tl.constexpr):
    begin, inner_begin, inner_end, end = span
    return (end - begin) - (inner_end - inner_begin) if EDGE else inner_end - inner_begin


@triton.jit
def first_of_tile(span, index, FORM: tl.constexpr, EDGE: tl.constexpr):
    """The first row of the span's inner tile, or edge tile, number `index`."""
    begin, inner_begin, inner_end, _ = span
    if EDGE:
        tile = begin + index + tl.where(begin + index < inner_begin, 0, inner_end - inner_begin)
    else:
        tile = inner_begin + index
    return tile * FORM.step
