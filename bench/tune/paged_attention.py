"""Plans are for one count of rows times key heads. ROWS are some of those that the engine pads its steps to."""

import torch

from bench.harness import DEVICE
from bench.tune import Case, around, random, vary
from stretto.kernels.attention import Extents
from stretto.kernels.paged_attention import CacheLayer, arrival_counters, decode_attention, launch
from stretto.kernels.paged_attention.reference import ARRIVAL_COUNTERS
from stretto.kernels.rotary import Rotation

# Query heads, key heads and their size: GPT-2, Llama 3.2 1B, Llama 3.1 8B and Qwen3 0.6B.
HEADS = [(12, 12, 64), (32, 8, 64), (32, 8, 128), (16, 8, 128)]
ROWS = (1, 4, 16, 64)
LENGTHS = (250, 2000)
PAGE = 64
CYCLED = 1 << 27  # bytes of cache that a call reads, over several layers, so that none is found in L2
MAX_LAYERS = 32


def case(heads, key_heads, size, rows, length, cycled=CYCLED):
    pages = -(-length // PAGE)
    layers = min(-(-cycled // (4 * rows * length * key_heads * size)), MAX_LAYERS)

    def inputs():
        index = torch.arange(rows * pages, device=DEVICE, dtype=torch.int32)
        extents = Extents(index[::pages].contiguous(), index.new_full((rows,), length), index.flip(0))
        shape, arrivals = (len(index), key_heads, PAGE, size), arrival_counters(DEVICE)
        caches = [CacheLayer(random(*shape), random(*shape), arrivals) for _ in range(layers)]
        angles = random(length, size // 2, dtype=torch.float32)
        rotation = Rotation(torch.cat([angles.cos(), angles.sin()], 1))
        return [random(rows, heads + 2 * key_heads, size), caches, extents, rotation]

    def call(qkv, caches, extents, rotation):
        return [decode_attention(qkv, heads, cache, extents, length, rotation, overlap=True) for cache in caches]

    return Case(f"{rows} x {length}, {heads} heads of {size}", inputs, call)


CASES = [case(*heads, rows, length) for heads in HEADS for rows in ROWS for length in LENGTHS]


def candidates(rule, units, **_):
    splits = around(rule.splits, 1, launch.MAX_SPLITS) if units <= ARRIVAL_COUNTERS else (1,)
    every = vary(rule, splits=splits, tile=around(rule.tile, 16), warps=(4, 8), stages=(2, 3, 4))
    # A span, and the lead that begins it, are whole tiles.
    return [plan for plan in every if plan.min_span % plan.tile == plan.lead % plan.tile == 0]


CANDIDATES = {launch.plan: candidates}
