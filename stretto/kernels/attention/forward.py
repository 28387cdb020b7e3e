# mypy: ignore-errors
"""Flash attention's forward pass, for dense, padded, packed and paged input."""

import triton
import triton.language as tl

from stretto.kernels.attention.kernel import (
    EXTENTS,
    LOWEST,
    attend_tile,
    load_rows,
    locate,
    padded,
    split_program,
    statistic_offsets,
    store_rows,
)
from stretto.kernels.attention.scoring import (
    allowed_in,
    bias_in,
    boost_of,
    count_tiles,
    first_of_tile,
    kept_in,
    salts_of,
    span_of,
)


@triton.jit
def store_statistics(statistics, queries, query, top, total, FORM: tl.constexpr):
    if statistics.LSE is not None:
        at, live = statistic_offsets(statistics, queries, query, FORM), query < queries.length
        lse = tl.where(total == 0, 0.0, tl.log2(total))
        if statistics.TOP is None:
            lse += top
        else:
            tl.store(statistics.TOP + at, top, live)
        tl.store(statistics.LSE + at, lse, live)


@triton.jit(do_not_specialize=[*EXTENTS, "PAGES"])
def attention_kernel(
    Q, K, V, OUT, q_strides, k_strides, v_strides, out_strides, K_TILES, V_TILES, statistics, PAGES,
    QUERY_STARTS, QUERY_LENGTHS, KEY_STARTS, KEY_LENGTHS, query_rows, key_rows, scoring, tiles, FORM: tl.constexpr,
):  # fmt: skip
    """A program takes one tile of one head's queries."""
    sequence, head, tile = split_program(tiles, FORM.heads)
    first = (tiles - 1 - tile) * FORM.tile  # the last queries see the most keys, so they start first
    queries = locate(QUERY_STARTS, QUERY_LENGTHS, query_rows, sequence, head)
    keys = locate(KEY_STARTS, KEY_LENGTHS, key_rows, sequence, head // FORM.group)
    if first >= (queries.length if FORM.packed else query_rows):
        return
    q = load_rows(Q, q_strides, queries, first, FORM.tile, FORM.size, FORM)
    span, salts = span_of(scoring, queries, keys, first, FORM), salts_of(scoring, queries, FORM)

    query = first + tl.arange(0, FORM.tile)
    acc = tl.zeros((FORM.tile, padded(FORM.value_size)), tl.float32)
    top, total = tl.full((FORM.tile,), LOWEST, tl.float32), tl.zeros((FORM.tile,), tl.float32)
    for EDGE in tl.static_range(FORM.edges_only, 2):
        for index in tl.range(count_tiles(span, EDGE), num_stages=FORM.edge_stages if EDGE else None):
            start = first_of_tile(span, index, FORM, EDGE)
            k = load_rows(K, k_strides, keys, start, FORM.step, FORM.size, FORM, EDGE, K_TILES, PAGES)
            v = load_rows(V, v_strides, keys, start, FORM.step, FORM.value_size, FORM, EDGE, V_TILES, PAGES)
            row, column = query[:, None], start + tl.arange(0, FORM.step)[None, :]
            allowed = allowed_in(scoring, queries, keys, row, column, FORM) if EDGE else None
            acc, top, total = attend_tile(
                q, k, v, allowed, acc, top, total, scoring.scale, FORM.precision,
                bias_in(scoring, queries, keys, row, column, FORM, EDGE) if FORM.biased[EDGE] else None,
                None if scoring.SEED is None else kept_in(scoring, salts, row, column),
            )  # fmt: skip

    factor = boost_of(scoring) / tl.where(total == 0, 1.0, total)  # a query with no allowed key gives 0
    store_rows(OUT, out_strides, queries, first, acc * factor[:, None], FORM.value_size, FORM)
    store_statistics(statistics, queries, query, top, total, FORM)
