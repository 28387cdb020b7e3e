"""Flash attention. Scores are in base 2: `scale` includes log2(e)."""

import triton
import triton.language as tl

# The running maximum starts finite, so that a row whose keys so far are all masked gets weights of 0, not NaN.
LOWEST = tl.constexpr(-3e38)


@triton.jit
def key_offsets(PAGES, origin, first, live, page_stride, row_stride, PAGE: tl.constexpr, TILE: tl.constexpr):
    """Offsets, [TILE, 1], of a sequence's keys from `first` on. A tile no longer than a page is aligned.

    `origin` is the sequence's first row or, with pages, its first entry in PAGES.
    """
    key = first + tl.arange(0, TILE)
    if PAGES is None:
        offsets = (origin + key).to(tl.int64) * row_stride
    else:
        page = (
            tl.load(PAGES + origin + first // PAGE) if TILE <= PAGE else tl.load(PAGES + origin + key // PAGE, live, 0)
        )
        offsets = page.to(tl.int64) * page_stride + (key % PAGE).to(tl.int64) * row_stride
    return offsets[:, None]


@triton.jit
def attend_tile(q, k, v, allowed, acc, top, total, scale, PRECISION: tl.constexpr):
    """Fold one tile of keys into the online softmax: the weighted sum, the best score and the sum of weights."""
    scores = tl.dot(q, k.T, input_precision=PRECISION)
    if allowed is not None:
        scores = tl.where(allowed, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None], PRECISION)
    return acc, new_top, total * shrink + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["QUERY_STARTS", "QUERY_LENGTHS", "KEY_STARTS", "KEY_LENGTHS", "PAGES", "tiles"])
def attention_kernel(
    Q, K, V, OUT, QUERY_STARTS, QUERY_LENGTHS, KEY_STARTS, KEY_LENGTHS, PAGES,
    q_row_stride, q_head_stride, q_size_stride,
    k_page_stride, k_row_stride, k_head_stride, k_size_stride,
    v_page_stride, v_row_stride, v_head_stride, v_size_stride,
    tiles, scale, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr, QUERY_TILE: tl.constexpr, KEY_TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one tile of one head's queries. The grid is flat because its other axes end at 65,535."""
    program = tl.program_id(0)
    first = (tiles - 1 - program % tiles) * QUERY_TILE  # the last queries see the most keys, so they start first
    head, sequence = (program // tiles % HEADS).to(tl.int64), program // tiles // HEADS
    queries = tl.load(QUERY_LENGTHS + sequence)
    if first >= queries:
        return
    keys, origin = tl.load(KEY_LENGTHS + sequence), tl.load(KEY_STARTS + sequence)

    query = first + tl.arange(0, QUERY_TILE)[:, None]
    row = tl.load(QUERY_STARTS + sequence).to(tl.int64) + query
    lane = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    in_size = lane < SIZE
    q = tl.load(Q + row * q_row_stride + head * q_head_stride + lane * q_size_stride, (query < queries) & in_size, 0.0)
    K += head // GROUP * k_head_stride + lane * k_size_stride
    V += head // GROUP * v_head_stride + lane * v_size_stride

    # Keys run from `begin` to `end`. Those from `inner_begin` to `inner_end` are seen by every query of the tile.
    past = keys - queries  # a causal query i is token `past + i` of its sequence
    begin, inner_begin, inner_end, end = 0, 0, keys // KEY_TILE * KEY_TILE, keys
    if CAUSAL:
        end = tl.minimum(past + first + QUERY_TILE, keys)
        inner_end = tl.maximum(past + first + 1, 0) // KEY_TILE * KEY_TILE
    if window is not None:
        begin = tl.maximum(past + first + 1 - window, 0) // KEY_TILE * KEY_TILE
        inner_begin = tl.cdiv(tl.maximum(past + first + QUERY_TILE - window, 0), KEY_TILE) * KEY_TILE
        inner_begin = tl.minimum(inner_begin, inner_end)

    acc = tl.zeros((QUERY_TILE, BLOCK), tl.float32)
    top, total = tl.full((QUERY_TILE,), LOWEST, tl.float32), tl.zeros((QUERY_TILE,), tl.float32)
    bounds = (begin, inner_begin, inner_end, end)
    for part in tl.static_range(1 if window is None else 0, 3):  # the window's edge, the inner tiles, the last edge
        for start in tl.range(bounds[part], bounds[part + 1], KEY_TILE, num_stages=None if part == 1 else 1):
            key = start + tl.arange(0, KEY_TILE)
            live = (key < keys) | (part == 1)
            k_at = K + key_offsets(PAGES, origin, start, live, k_page_stride, k_row_stride, PAGE, KEY_TILE)
            v_at = V + key_offsets(PAGES, origin, start, live, v_page_stride, v_row_stride, PAGE, KEY_TILE)
            k, v = tl.load(k_at, live[:, None] & in_size, 0.0), tl.load(v_at, live[:, None] & in_size, 0.0)
            allowed = key[None, :] <= past + query if CAUSAL else live[None, :]
            if window is not None:
                allowed &= key[None, :] > past + query - window
            acc, top, total = attend_tile(q, k, v, None if part == 1 else allowed, acc, top, total, scale, PRECISION)

    out = acc / tl.where(total == 0, 1.0, total)[:, None]  # a query with no allowed key gives 0
    tl.store(OUT + (row * HEADS + head) * SIZE + lane, out, (query < queries) & in_size)
