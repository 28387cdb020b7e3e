# mypy: ignore-errors
"""Finds on the device which tiles a mask rules out, and which it leaves untouched."""

import triton
import triton.language as tl

from stretto.kernels.attention.kernel import split_program
from stretto.kernels.attention.scoring import SURVEY_TILE, load_mask, span_offset


@triton.jit
def survey_tile(SPANS, scoring, entry, head, first, own_rows, other_rows, OF_KEYS: tl.constexpr):
    """Store the extent of what some row of the tile sees, and the first run that is untouched in all its rows."""
    VECTOR: tl.constexpr = scoring.mask_query_stride is None or scoring.mask_key_stride is None
    CHUNK: tl.constexpr = 512 if VECTOR else 64
    own = first + tl.arange(0, SURVEY_TILE)[:, None]
    begin, inner_begin, inner_end, end = other_rows, other_rows, other_rows, 0
    for start in range(0, other_rows, CHUNK):
        other = start + tl.arange(0, CHUNK)[None, :]
        values = load_mask(scoring, entry, head, other if OF_KEYS else own, own if OF_KEYS else other)
        if values.dtype.is_floating():
            seen, touched = values != -float("inf"), values != 0
        else:
            seen, touched = values != 0, values == 0
        if values.shape[0] > 1:
            seen = tl.max((seen & (own < own_rows)).to(tl.int32), 0, keep_dims=True) != 0
            touched = tl.max((touched & (own < own_rows)).to(tl.int32), 0, keep_dims=True) != 0
        seen &= other < other_rows
        begin = tl.minimum(begin, tl.min(tl.where(seen, other, other_rows)))
        end = tl.maximum(end, tl.max(tl.where(seen, other + 1, 0)))
        inner_begin = tl.minimum(inner_begin, tl.min(tl.where(touched, other_rows, other)))
        inner_end = tl.minimum(inner_end, tl.min(tl.where(touched & (other > inner_begin), other, other_rows)))
    SPANS += span_offset(scoring, entry, head, first, tl.maximum(own_rows, other_rows), OF_KEYS)
    tl.store(SPANS, begin)
    tl.store(SPANS + 1, inner_begin)
    tl.store(SPANS + 2, inner_end)
    tl.store(SPANS + 3, end)


@triton.jit(do_not_specialize=["query_rows", "key_rows", "tiles"])
def survey_kernel(SPANS, scoring, query_rows, key_rows, tiles):
    """The grid's second axis is 0 for tiles of queries, and 1 for the tiles of keys that the backward pass takes."""
    entry, head, tile = split_program(tiles, scoring.mask_heads)
    if tl.program_id(1) == 0:
        survey_tile(SPANS, scoring, entry, head, tile * SURVEY_TILE, query_rows, key_rows, False)
    else:
        survey_tile(SPANS, scoring, entry, head, tile * SURVEY_TILE, key_rows, query_rows, True)
