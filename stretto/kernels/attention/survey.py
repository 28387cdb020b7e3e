# mypy: ignore-errors
"""Finds on the device which tiles a mask rules out, and which it leaves untouched.

-inf rules a key out. A faint value, such as the lowest of fp32 or bf16, does so only in a row that also has a clear
one: a row of nothing but faint values attends to them all.
"""

import triton
import triton.language as tl

from stretto.kernels.attention.kernel import split_program
from stretto.kernels.attention.scoring import DEEPEST, SURVEY_TILE, load_mask, span_offset

# Beside a key whose value is above CLEAR, one at or below FAINT weighs exactly 0, unless scores near overflow.
# The lowest of fp16 is not faint: queries and keys of a few hundred outweigh it.
FAINT, CLEAR = DEEPEST, tl.constexpr(-1024.0)


@triton.jit
def every_row_has_a_clear_key(scoring, entry, head, query, query_rows, key_rows, CHUNK: tl.constexpr):
    """It stops once it knows, which for most masks is after the first chunk."""
    lacking, start = (query < query_rows).to(tl.int32), 0
    while (start < key_rows) & (tl.max(lacking) > 0):
        key = start + tl.arange(0, CHUNK)[None, :]
        clear = load_mask(scoring, entry, head, query, key) > CLEAR
        if clear.shape[1] > 1:
            clear &= key < key_rows
        lacking &= 1 - tl.max(clear.to(tl.int32), 1, keep_dims=True)
        start += CHUNK
    return tl.max(lacking) == 0


@triton.jit
def survey_tile(
    SPANS, scoring, entry, head, first, own_rows, other_rows, OF_KEYS: tl.constexpr, SKIP_FAINT: tl.constexpr
):
    """Store the extent of what some row of the tile sees, and the first run that is untouched in all its rows."""
    VECTOR: tl.constexpr = scoring.mask_query_stride is None or scoring.mask_key_stride is None
    CHUNK: tl.constexpr = 512 if VECTOR else 64
    own, rows = first + tl.arange(0, SURVEY_TILE)[:, None], tl.maximum(own_rows, other_rows)
    floor = -float("inf")
    if SKIP_FAINT and not OF_KEYS:
        floor = tl.where(
            every_row_has_a_clear_key(scoring, entry, head, own, own_rows, other_rows, CHUNK), FAINT, floor
        )
    begin, inner_begin, inner_end, end = other_rows, other_rows, other_rows, 0
    for start in range(0, other_rows, CHUNK):
        other = start + tl.arange(0, CHUNK)[None, :]
        values = load_mask(scoring, entry, head, other if OF_KEYS else own, own if OF_KEYS else other)
        if values.dtype.is_floating():
            seen, touched = ~(values <= floor), values != 0  # NaN is seen
        else:
            seen, touched = values != 0, values == 0
        if values.shape[0] > 1:
            seen = tl.max((seen & (own < own_rows)).to(tl.int32), 0, keep_dims=True) != 0
            touched = tl.max((touched & (own < own_rows)).to(tl.int32), 0, keep_dims=True) != 0
        seen &= other < other_rows
        if SKIP_FAINT and OF_KEYS:  # only the queries that visited these keys going forward
            SPAN, live = SPANS + span_offset(scoring, entry, head, other, rows, False), other < other_rows
            seen &= (tl.load(SPAN, live, 0) < first + SURVEY_TILE) & (tl.load(SPAN + 3, live, 0) > first)
        begin = tl.minimum(begin, tl.min(tl.where(seen, other, other_rows)))
        end = tl.maximum(end, tl.max(tl.where(seen, other + 1, 0)))
        inner_begin = tl.minimum(inner_begin, tl.min(tl.where(touched, other_rows, other)))
        inner_end = tl.minimum(inner_end, tl.min(tl.where(touched & (other > inner_begin), other, other_rows)))
    SPANS += span_offset(scoring, entry, head, first, rows, OF_KEYS)
    tl.store(SPANS, begin)
    tl.store(SPANS + 1, inner_begin)
    tl.store(SPANS + 2, inner_end)
    tl.store(SPANS + 3, end)


@triton.jit(do_not_specialize=["query_rows", "key_rows", "tiles", "first_side"])
def survey_kernel(SPANS, scoring, query_rows, key_rows, tiles, first_side, SKIP_FAINT: tl.constexpr):
    """The grid's second axis counts sides: 0 is the queries, and 1 the keys, whose tiles the backward pass takes."""
    entry, head, tile = split_program(tiles, scoring.mask_heads)
    if first_side + tl.program_id(1) == 0:
        survey_tile(SPANS, scoring, entry, head, tile * SURVEY_TILE, query_rows, key_rows, False, SKIP_FAINT)
    else:
        survey_tile(SPANS, scoring, entry, head, tile * SURVEY_TILE, key_rows, query_rows, True, SKIP_FAINT)
