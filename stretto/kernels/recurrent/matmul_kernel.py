# mypy: ignore-errors
"""Device code: an fp32 matrix product at a precision of the caller's choice."""

import triton
import triton.language as tl

from stretto.kernels.recurrent.tiles import operand


@triton.jit(do_not_specialize=["slices"])
def matmul_kernel(
    A, B, OUT, height, width, depth, slices, a_row_stride, a_column_stride, b_row_stride, b_column_stride,
    BLOCK: tl.constexpr, SLICE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """OUT: [splits, height, width] holds the product over each run of `slices` slices of the depth."""
    across, split = tl.cdiv(width, BLOCK), tl.program_id(1).to(tl.int64)
    row = (tl.program_id(0) // across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.full((BLOCK, BLOCK), 0, tl.float32)
    for index in range(slices):
        k = (split * slices + index) * SLICE + tl.arange(0, SLICE)
        a = tl.load(A + row * a_row_stride + k[None, :] * a_column_stride, (row < height) & (k[None, :] < depth), 0.0)
        b = tl.load(
            B + k[:, None] * b_row_stride + column * b_column_stride, (k[:, None] < depth) & (column < width), 0.0
        )
        total = tl.dot(operand(a, PRECISION), operand(b, PRECISION), total, PRECISION)
    tl.store(OUT + (split * height + row) * width + column, total, (row < height) & (column < width))
