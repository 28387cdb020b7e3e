import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stretto.kernels import runtime
from stretto.kernels.attention.kernel import attention_kernel


@dataclass(frozen=True)
class Plan:
    block: int  # the head size, padded for the tensor cores
    query_tile: int
    key_tile: int
    warps: int
    stages: int


@functools.cache
def plan(size: int, itemsize: int, gpu: runtime.Hardware) -> Plan:
    block = max(runtime.power_of_two(size), 16)
    if itemsize == 4:  # exact fp32 products run on the ordinary cores, with both operands in registers
        return Plan(
            block, 32 if block <= 64 else 16, 16, warps=4 if block <= 32 else 8, stages=2 if block <= 128 else 1
        )
    if block == 256:
        return Plan(block, 64, 32, warps=8, stages=2)
    return Plan(block, 64, 64, warps=4, stages=3 if gpu.roomy or block <= 64 else 2)


def _output(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


def _key_strides(x: Tensor) -> tuple[int, ...]:
    """Page, row, head and size strides of packed or paged keys."""
    return (0, *x.stride()) if x.ndim == 3 else (x.stride(0), x.stride(2), x.stride(1), x.stride(3))


@runtime.register(_output)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    query_lengths: Tensor,
    key_starts: Tensor,
    key_lengths: Tensor,
    pages: Tensor | None,
    longest: int,
    causal: bool,
    window: int | None,
    scale: float,
) -> Tensor:
    out = _output(q)
    _, heads, size = q.shape
    tiles = plan(size, q.itemsize, runtime.hardware(q.device))
    query_tiles = runtime.ceil_div(longest, tiles.query_tile)
    runtime.launch(
        attention_kernel, (query_tiles * heads * len(query_starts),),
        q, k, v, out, *map(runtime.dense, (query_starts, query_lengths, key_starts, key_lengths, pages)),
        *q.stride(), *_key_strides(k), *_key_strides(v), query_tiles, scale * runtime.LOG2_E, window,
        HEADS=heads, GROUP=heads // k.shape[1], SIZE=size, PAGE=None if pages is None else k.shape[2], CAUSAL=causal,
        PRECISION=runtime.dot_precision(q.dtype), QUERY_TILE=tiles.query_tile, KEY_TILE=tiles.key_tile,
        BLOCK=tiles.block, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out
