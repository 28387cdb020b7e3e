import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stretto.kernels import runtime
from stretto.kernels.norm.kernel import norm_kernel


@dataclass(frozen=True)
class Plan:
    rows: int
    block: int
    warps: int


@functools.cache
def plan(width: int) -> Plan:
    """One row a program and 16 elements a thread. Narrow rows share a program, to keep its loads wide."""
    block = runtime.power_of_two(width)
    rows = max(1, 512 // block)
    return Plan(rows, block, warps=min(rows * block // 512, 16))


def _outputs(x: Tensor, residual: Tensor | None, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if residual is None else 2)]


@runtime.register(_outputs)
def norm(
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    overlap: bool,
) -> list[Tensor]:
    """x, residual: [rows, width]. Returns the normalised rows and, with a residual, the sum."""
    rows, width = x.shape
    tiles = plan(width)
    outputs = _outputs(x, residual)
    runtime.launch(
        norm_kernel, (runtime.ceil_div(rows, tiles.rows),),
        x, residual, runtime.dense(gain), runtime.dense(bias), outputs[0], outputs[-1],
        rows, *x.stride(), *(x if residual is None else residual).stride(), eps,
        WIDTH=width, CENTERED=centered, ROWS=tiles.rows, BLOCK=tiles.block,
        num_warps=tiles.warps, **runtime.overlap_options(overlap, x.device),
    )  # fmt: skip
    return outputs
