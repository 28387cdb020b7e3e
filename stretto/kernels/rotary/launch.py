import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stretto.kernels import runtime
from stretto.kernels.rotary.kernel import rotary_kernel


@dataclass(frozen=True)
class Plan:
    programs: int  # for each token
    head_tile: int
    kv_tile: int
    block: int


@functools.cache
def plan(heads: int, kv_heads: int, size: int) -> Plan:
    """About 2,048 query elements a program: 16 a thread."""
    block = runtime.power_of_two(size)
    head_tile = min(runtime.power_of_two(heads), max(2048 // block, 1))
    programs = runtime.ceil_div(heads, head_tile)
    return Plan(programs, head_tile, runtime.power_of_two(runtime.ceil_div(kv_heads, programs)), block)


def _output(qkv: Tensor, heads: int, rotates: bool, *_: Any) -> Tensor:
    return qkv.new_empty(qkv.shape[0] if rotates else 0, (qkv.shape[1] + heads) // 2, qkv.shape[2])


@runtime.register(_output, mutates=("keys", "values"))
def rotate_and_store(
    qkv: Tensor,
    heads: int,
    rotates: bool,
    positions: Tensor,
    table: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    eps: float,
    keys: Tensor | None,
    values: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    """Returns the queries and keys if it `rotates`, and no rows if it only stores."""
    qk = _output(qkv, heads, rotates)
    tokens, kv_heads, size = qkv.shape[0], qk.shape[1] - heads, qkv.shape[2]
    tiles = plan(heads, kv_heads, size)
    runtime.launch(
        rotary_kernel, (tokens, tiles.programs),
        qkv, *map(runtime.dense, (positions, table, query_gain, key_gain)), qk if rotates else None,
        keys, values, runtime.dense(slots), *qkv.stride(), eps,
        HEADS=heads, KV_HEADS=kv_heads, SIZE=size, PAGE=None if keys is None else keys.shape[2],
        HEAD_TILE=tiles.head_tile, KV_TILE=tiles.kv_tile, BLOCK=tiles.block, num_warps=4,
    )  # fmt: skip
    return qk
