"""Matrices of 8-bit values with a scale for each row, in plain torch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stretto.kernels.checks import expect

LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
BAND_ELEMENTS = 1 << 18  # widened at once by each thread: a megabyte, which stays in a core's cache


class Quantized(NamedTuple):
    """Stands for `values * scales[:, None]`."""

    values: Tensor  # [rows, columns], int8 or float8_e4m3fn
    scales: Tensor  # [rows], fp32
    dtype: torch.dtype  # of the matrix that it stands for, and so of the activations


Matrix = Tensor | Quantized


def quantize(rows: Tensor, storage: torch.dtype) -> Quantized:
    """Round to nearest, with each row's largest weight at the type's limit. Every device gives the same bits."""
    wide = rows.float()
    # A product, because CUDA divides by a constant in that way and the CPU does not.
    scales = (wide.abs().amax(1) * (1 / LARGEST[storage])).clamp(min=torch.finfo(torch.float32).tiny)
    wide = wide / scales[:, None]
    return Quantized((wide if storage.is_floating_point else wide.round_()).to(storage), scales, rows.dtype)


def parts(name: str, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """A matrix's stored values, and its scales if it has any."""
    if not isinstance(matrix, Quantized):
        return matrix, None
    if matrix.values.dtype not in LARGEST:
        raise RuntimeError(f"Expected {name}'s values to be int8 or float8_e4m3fn, but got {matrix.values.dtype}")
    expect(f"{name}'s scales", matrix.scales, matrix.values.shape[:1], torch.float32)
    return matrix.values, matrix.scales


def dequantize(matrix: Matrix) -> Tensor:
    if not isinstance(matrix, Quantized):
        return matrix
    values, scales, dtype = matrix
    whole = values.new_empty(values.shape, dtype=dtype)
    for rows, band in widened_bands(values):
        whole[rows] = band.to(torch.promote_types(dtype, band.dtype)) * scales[rows, None]
    return whole


def widened_bands(values: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """8-bit values in fp32, a band of rows at a time. Each band takes the memory of the one before."""
    elements = BAND_ELEMENTS * (torch.get_num_threads() if values.is_cpu else 64)
    step = max(elements // max(values.shape[1], 1), 1)
    buffer = values.new_empty(values[:step].shape, dtype=torch.float32)
    for start in range(0, len(values), step):
        band = values[start : start + step]
        if band.is_cpu and band.is_floating_point():
            # torch widens fp8 one value at a time. Its bits, moved to their places in fp16, are the value / 256.
            halves = band.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)
            yield slice(start, start + step), buffer[: len(band)].copy_(halves).mul_(256)
        else:
            yield slice(start, start + step), buffer[: len(band)].copy_(band)
