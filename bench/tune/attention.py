"""A plan serves every length and pattern, so it is timed, and seen to fit, on several of each."""

import functools

import torch

from bench.harness import DEVICE
from bench.tune import Case, random, vary
from stretto.kernels.attention import Extents, attention, plans
from stretto.kernels.attention.scoring import SURVEY_TILE
from stretto.nn.attention import scaled_dot_product_attention

SIZES = (64, 128)
PAGE = 64


def dense_inputs(shape, key_heads, padding):
    batch, heads, length, size = shape
    lengths = torch.randint(length // 16, length + 1, (batch,), device=DEVICE, dtype=torch.int32)
    mask = (torch.arange(length, device=DEVICE) < lengths[:, None])[:, None, None]
    keywords = {None: {}, "mask": dict(attn_mask=mask), "lengths": dict(query_lengths=lengths, key_lengths=lengths)}
    return [random(*shape), *(random(batch, key_heads or heads, length, size) for _ in "kv"), keywords[padding]]


def dense(shape, backward, causal=False, key_heads=None, padding=None):
    def call(q, k, v, keywords):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=key_heads is not None, **keywords)

    inputs = functools.partial(dense_inputs, shape, key_heads, padding)
    return Case(f"{shape}, {causal=}, {padding=}", inputs, call, backward)


def prefill(sequences, length, size, heads=(32, 8)):
    """As the engine calls it: packed queries, and keys in pages."""

    def inputs():
        pages = -(-length // PAGE)
        index = torch.arange(sequences * pages, device=DEVICE, dtype=torch.int32)
        queries = Extents.end_to_end(index.new_full((sequences,), length))
        keys = Extents(index[::pages].contiguous(), queries.lengths, index.flip(0))
        k, v = (random(len(index), heads[1], PAGE, size) for _ in "kv")
        return [random(sequences * length, heads[0], size), k, v, queries, keys]

    return Case(f"prefill {sequences} x {length}", inputs, functools.partial(attention, longest=length, causal=True))


CASES = [
    case
    for size in SIZES
    for backward in (False, True)
    for case in (
        dense((32, 12, 512, size), backward),
        dense((1, 16, 4096, size), backward, causal=True),
        dense((8, 12, 1001, size), backward, causal=True, key_heads=4),
        dense((32, 12, 512, size), backward, padding="lengths"),
        dense((32, 12, 512, size), backward, padding="mask"),
        dense((16, 12, 197, size), backward, padding="mask"),
    )
] + [prefill(8, 500, size) for size in SIZES]


def candidates(rule, which, mask, gpu, **_):
    tiles = [tile for tile in (64, 128) if mask is None or tile <= SURVEY_TILE.value]
    stages, tma = (2, 3, 4) if which == "forward" else (2, 3), (False, True) if gpu.capability >= 90 else (False,)
    every = vary(rule, tile=tiles, step=(32, 64, 128), warps=(4, 8), stages=stages, tma=tma, registers=(None,))
    # A warp takes 16 or 32 of a program's rows. Hopper's own instructions need 64 rows for each four warps.
    tried = [plan for plan in every if plan.tile // plan.warps in (16, 32)]
    return [*tried, *vary(rule, registers=(None, 128, 168))]


CANDIDATES = {plans.plan: candidates}
