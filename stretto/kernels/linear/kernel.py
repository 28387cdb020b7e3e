"""`activation(norm(x) @ W.T + bias) + residual` for programs that hold whole rows of W, all bound by reading it once.

W: [outputs, INPUTS], or with GATED [2 * outputs, INPUTS]: the gates' rows and then the values'. Y: [rows, outputs].
An 8-bit W comes with SCALES, one for each of its rows, which multiply the product.
"""

import triton
import triton.language as tl

from stretto.kernels.activation.kernel import apply_activation
from stretto.kernels.linear.widening import widen
from stretto.kernels.norm.kernel import load_affine, normalize_rows
from stretto.kernels.overlap import start_next_kernel, wait_for_inputs
from stretto.kernels.primitives import load_tile


@triton.jit
def load_weights(at, live, REUSED: tl.constexpr = False):
    """A weight that is used once a step is evicted first, which leaves L2 to the activations and the KV cache."""
    return tl.load(at, live, 0.0, eviction_policy="" if REUSED else "evict_first")


@triton.jit
def vector_kernel(
    X, W, SCALES, BIAS, RESIDUAL, Y,
    outputs, x_row_stride, x_column_stride, w_row_stride, w_column_stride, residual_row_stride, residual_column_stride,
    NORM_GAIN, NORM_BIAS, eps,
    INPUTS: tl.constexpr, NORM: tl.constexpr, CENTERED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, LINES: tl.constexpr, BLOCK_IN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One or two rows, by plain multiply-add. All of a program's weights are in registers before its inputs exist."""
    start_next_kernel(OVERLAP)
    BLOCK_OUT: tl.constexpr = LINES // 2 if GATED else LINES
    output = tl.program_id(0).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[:, None]
    # A thread takes 8 neighbouring weights even if they are bytes, as it takes 8 of x: the two then meet in registers.
    column = tl.max_contiguous(tl.arange(0, BLOCK_IN).to(tl.int64), 8)[None, :]
    in_outputs, in_inputs = output < outputs, column < INPUTS
    W += column * w_column_stride
    w = load_weights(W + output * w_row_stride, in_outputs & in_inputs)
    scale, bias = load_affine(SCALES, BIAS, output, in_outputs)
    if GATED:
        value_w = load_weights(W + (outputs + output) * w_row_stride, in_outputs & in_inputs)
        value_scale, value_bias = load_affine(SCALES, BIAS, outputs + output, in_outputs)
    gain, shift = load_affine(NORM_GAIN, NORM_BIAS, column, in_inputs)
    wait_for_inputs(OVERLAP)

    for index in tl.static_range(ROWS):
        row = tl.full((), index, tl.int64)
        x = tl.load(X + row * x_row_stride + column * x_column_stride, in_inputs, 0.0).to(tl.float32)
        residual = load_tile(RESIDUAL, residual_row_stride, residual_column_stride, row, output, in_outputs)
        if NORM:
            x = normalize_rows(x, in_inputs, gain, shift, eps, INPUTS, CENTERED)
        y = apply_activation(tl.sum(widen(w, tl.float32) * x, 1, keep_dims=True) * scale + bias, ACTIVATION)
        if GATED:
            y *= tl.sum(widen(value_w, tl.float32) * x, 1, keep_dims=True) * value_scale + value_bias
        tl.store(Y + row * outputs + output, y + residual, in_outputs)


@triton.jit(do_not_specialize=["rows"])
def sliced_kernel(
    X, W, SCALES, BIAS, RESIDUAL, Y,
    outputs, x_row_stride, x_column_stride, w_row_stride, w_column_stride, residual_row_stride, residual_column_stride,
    NORM_GAIN, NORM_BIAS, eps, rows,
    INPUTS: tl.constexpr, NORM: tl.constexpr, CENTERED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, LINES: tl.constexpr, BLOCK_IN: tl.constexpr, SLICES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Narrow inputs on tensor cores. A program holds LINES whole rows of W, and each warp multiplies a slice of them.

    With GATED, the first half of those are gates and the rest their values.
    """
    start_next_kernel(OVERLAP)
    SLICE: tl.constexpr = BLOCK_IN // SLICES
    BLOCK_OUT: tl.constexpr = LINES // 2 if GATED else LINES
    first, line = tl.program_id(0).to(tl.int64) * BLOCK_OUT, tl.arange(0, LINES)
    w_row, in_outputs = first + line % BLOCK_OUT + line // BLOCK_OUT * outputs, first + line % BLOCK_OUT < outputs
    w_column = (tl.arange(0, SLICES)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]).to(tl.int64)
    W += w_row[None, :, None] * w_row_stride + w_column * w_column_stride
    w = load_weights(W, in_outputs[None, :, None] & (w_column < INPUTS))  # [SLICES, LINES, SLICE]
    output = first + tl.arange(0, BLOCK_OUT)[None, :]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK_IN)[None, :].to(tl.int64)
    scale, bias = load_affine(SCALES, BIAS, w_row[None, :], in_outputs[None, :])
    gain, shift = load_affine(NORM_GAIN, NORM_BIAS, column, column < INPUTS)
    wait_for_inputs(OVERLAP)

    live = (row < rows) & (output < outputs)
    x = tl.load(X + row * x_row_stride + column * x_column_stride, (row < rows) & (column < INPUTS), 0.0)
    residual = load_tile(RESIDUAL, residual_row_stride, residual_column_stride, row, output, live)
    if NORM:
        x = normalize_rows(x.to(tl.float32), column < INPUTS, gain, shift, eps, INPUTS, CENTERED).to(x.dtype)
    slices = tl.dot(widen(w, x.dtype), x.reshape(ROWS, SLICES, SLICE).permute(1, 2, 0))
    y = tl.sum(slices, 0).T * scale + bias  # [ROWS, LINES]
    if GATED:
        y, value = y.reshape(ROWS, 2, BLOCK_OUT).permute(0, 2, 1).split()
    y = apply_activation(y, ACTIVATION)
    if GATED:
        y *= value
    tl.store(Y + row * outputs + output, y + residual, live)


@triton.jit
def dequantize_kernel(W, SCALES, Y, row_stride, column_stride, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    """For a product of so many rows that cuBLAS repays a wide copy of W."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    w = load_weights(W + row * row_stride + column * column_stride, column < INPUTS)
    tl.store(Y + row * INPUTS + column, widen(w, tl.float32) * tl.load(SCALES + row), column < INPUTS)
