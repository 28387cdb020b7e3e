import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stretto.kernels import runtime
from stretto.kernels.linear.kernel import sliced_kernel, streamed_kernel, vector_kernel
from stretto.kernels.linear.matmul_kernel import gelu_matmul_kernel
from stretto.kernels.linear.product import SMALL_MATRIX
from stretto.kernels.norm import launch as norm_launch

VOCABULARY_SIZED = 30_000  # outputs; enough to fill the card with wide tiles


@dataclass(frozen=True)
class Plan:
    form: Literal["vector", "sliced", "streamed"]
    rows: int
    block_out: int
    block_in: int
    warps: int
    stages: int = 1
    overlaps: bool = True


@functools.cache
def plan(rows: int, inputs: int, outputs: int, gated: bool, itemsize: int, gpu: runtime.Hardware) -> Plan:
    whole_row, matrices = runtime.power_of_two(inputs), 2 if gated else 1
    if rows <= 2 and whole_row * itemsize * matrices <= 32768:
        tile_bytes, warps = (16384, 4) if whole_row <= 1024 else (32768, 8)
        block_out = min(max(tile_bytes // (whole_row * itemsize * matrices), 1), 64)
        return Plan("vector", rows, block_out, whole_row, warps)
    if itemsize == 2 and whole_row <= 1024 and rows <= 32 and (outputs < VOCABULARY_SIZED or rows <= 4):
        tile_rows = 8 if rows <= 8 else 16
        return Plan("sliced", tile_rows, 16 // matrices, max(whole_row, 128), warps=tile_rows // 2)
    block_out = 64 if outputs >= VOCABULARY_SIZED else 32 if outputs >= 4096 else 16
    block_in = 32 if itemsize == 4 else 128 if gated or block_out == 64 or rows > 16 else 256
    tile_rows = max(runtime.power_of_two(rows), 16)
    # Overlap gains on small matrices. On large ones the waiting programs crowd out the running ones, and it loses.
    overlaps = inputs * outputs * matrices <= SMALL_MATRIX
    return Plan("streamed", tile_rows, block_out, block_in, warps=4, stages=5 if gpu.roomy else 3, overlaps=overlaps)


def _output(x: Tensor, weight: Tensor, gated: bool, float_output: bool, *_: Any) -> Tensor:
    outputs = weight.shape[0] // (2 if gated else 1)
    return x.new_empty(x.shape[0], outputs, dtype=torch.float32 if float_output else x.dtype)


@runtime.register(_output)
def linear(
    x: Tensor,
    weight: Tensor,
    gated: bool,
    float_output: bool,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    normalized: bool,
    norm_gain: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    centered: bool,
    overlap: bool,
) -> Tensor:
    y = _output(x, weight, gated, float_output)
    (rows, outputs), inputs = y.shape, x.shape[1]
    tiles = plan(rows, inputs, outputs, gated, x.itemsize, runtime.hardware(x.device))
    overlap = overlap and tiles.overlaps
    if normalized and tiles.form == "streamed":
        # Each program would have to read all of x twice, which costs more than one more launch.
        (x,) = norm_launch.norm(x, None, norm_gain, norm_bias, eps, centered, overlap)

    grid = (runtime.ceil_div(outputs, tiles.block_out), runtime.ceil_div(rows, max(tiles.rows, 1)))
    operands = (weight, runtime.dense(bias))
    rest = (residual, y, outputs, *x.stride(), *weight.stride(), *(y if residual is None else residual).stride())
    options: dict[str, Any] = dict(
        INPUTS=inputs, ACTIVATION=activation, GATED=gated, ROWS=tiles.rows, BLOCK_OUT=tiles.block_out,
        BLOCK_IN=tiles.block_in, num_warps=tiles.warps, num_stages=tiles.stages,
        **runtime.overlap_options(overlap, x.device),
    )  # fmt: skip
    if tiles.form == "streamed":
        precision = runtime.dot_precision(x.dtype)
        runtime.launch(streamed_kernel, grid, x, *operands, *rest, rows, PRECISION=precision, **options)
        return y
    arguments = (*operands, runtime.dense(norm_gain), runtime.dense(norm_bias), *rest, eps)
    options.update(NORM=normalized, CENTERED=centered)
    if tiles.form == "vector":
        runtime.launch(vector_kernel, grid, x, *arguments, **options)
    else:
        runtime.launch(sliced_kernel, grid, x, *arguments, rows, SLICES=tiles.warps, **options)
    return y


def fuses_gelu(x: Tensor, weight: Tensor) -> bool:
    """The fused product is planned for Hopper's copy engine, which needs dense rows on 16-byte boundaries."""
    dense = x.is_contiguous() and weight.is_contiguous() and x.storage_offset() % 8 == weight.storage_offset() % 8 == 0
    whole = weight.shape[0] % 8 == weight.shape[1] % 8 == 0 and weight.numel() > 0
    return x.itemsize == 2 and bool(dense) and whole and runtime.hardware(x.device).capability == 90


def gelu_matmul(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (rows, inputs), outputs = x.shape, len(weight)
    y, tile, block_in = x.new_empty(rows, outputs), 128, 64
    blocks = ((x, [tile, block_in]), (weight, [tile, block_in]), (y, [tile, tile]))
    runtime.launch(
        gelu_matmul_kernel, (runtime.ceil_div(rows, tile) * runtime.ceil_div(outputs, tile),),
        bias.contiguous(), *(TensorDescriptor.from_tensor(*pair) for pair in blocks),
        INPUTS=inputs, OUTPUTS=outputs, ROWS=tile, BLOCK_OUT=tile, BLOCK_IN=block_in,
        HARDWARE_TANH=not triton.knobs.runtime.interpret, num_warps=4, num_stages=3,
    )  # fmt: skip
    return y
