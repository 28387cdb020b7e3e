"""Three forms of `activation(norm(x) @ W.T + bias) + residual` for a few rows, all bound by reading W once.

W: [outputs, INPUTS], or with GATED [2 * outputs, INPUTS]: the gates' rows and then the values'. Y: [rows, outputs].
"""

import triton
import triton.language as tl

from stretto.kernels.activation.kernel import apply_activation
from stretto.kernels.norm.kernel import load_affine, normalize_rows
from stretto.kernels.overlap import start_next_kernel, wait_for_inputs


@triton.jit
def load_weights(at, live):
    """Each weight is used once a step. Evicting it first leaves L2 to the activations and the KV cache."""
    return tl.load(at, live, 0.0, eviction_policy="evict_first")


@triton.jit
def load_biases(BIAS, output, outputs, GATED: tl.constexpr):
    bias = 0.0 if BIAS is None else tl.load(BIAS + output, output < outputs, 0.0)
    value_bias = tl.load(BIAS + outputs + output, output < outputs, 0.0) if GATED and BIAS is not None else 0.0
    return bias, value_bias


@triton.jit
def load_residual(RESIDUAL, row, output, row_stride, column_stride, live):
    return 0.0 if RESIDUAL is None else tl.load(RESIDUAL + row * row_stride + output * column_stride, live, 0.0)


@triton.jit
def accumulate(x, w, total, lost, PRECISION: tl.constexpr):
    """Add a tile's product. Exact fp32 would be one long chain of roundings, so Kahan's sum carries what each loses."""
    if PRECISION == "ieee":
        part = tl.dot(x, w, lost, PRECISION)
        summed = total + part
        total, lost = summed, part - (summed - total)
    else:
        total = tl.dot(x, w, total, PRECISION)
    return total, lost


@triton.jit
def vector_kernel(
    X, W, BIAS, NORM_GAIN, NORM_BIAS, RESIDUAL, Y,
    outputs, x_row_stride, x_column_stride, w_row_stride, w_column_stride,
    residual_row_stride, residual_column_stride, eps,
    INPUTS: tl.constexpr, NORM: tl.constexpr, CENTERED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """One or two rows, by plain multiply-add. All of a program's weights are in registers before its inputs exist."""
    start_next_kernel(OVERLAP)
    output = tl.program_id(0).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[:, None]
    column = tl.arange(0, BLOCK_IN)[None, :].to(tl.int64)
    in_outputs, in_inputs = output < outputs, column < INPUTS
    W += column * w_column_stride
    w = load_weights(W + output * w_row_stride, in_outputs & in_inputs)
    if GATED:
        value_w = load_weights(W + (outputs + output) * w_row_stride, in_outputs & in_inputs)
    bias, value_bias = load_biases(BIAS, output, outputs, GATED)
    gain, shift = load_affine(NORM_GAIN, NORM_BIAS, column, in_inputs)
    wait_for_inputs(OVERLAP)

    for index in tl.static_range(ROWS):
        row = tl.full((), index, tl.int64)
        x = tl.load(X + row * x_row_stride + column * x_column_stride, in_inputs, 0.0).to(tl.float32)
        residual = load_residual(RESIDUAL, row, output, residual_row_stride, residual_column_stride, in_outputs)
        if NORM:
            x = normalize_rows(x, in_inputs, gain, shift, eps, INPUTS, CENTERED)
        y = apply_activation(tl.sum(w * x, 1, keep_dims=True) + bias, ACTIVATION)
        if GATED:
            y *= tl.sum(value_w * x, 1, keep_dims=True) + value_bias
        tl.store(Y + row * outputs + output, y + residual, in_outputs)


@triton.jit(do_not_specialize=["rows"])
def sliced_kernel(
    X, W, BIAS, NORM_GAIN, NORM_BIAS, RESIDUAL, Y,
    outputs, x_row_stride, x_column_stride, w_row_stride, w_column_stride,
    residual_row_stride, residual_column_stride, eps, rows,
    INPUTS: tl.constexpr, NORM: tl.constexpr, CENTERED: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, SLICES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Narrow inputs on tensor cores. A program holds 16 whole rows of W, and each warp multiplies a slice of them.

    With GATED those are 8 gates and their 8 values.
    """
    start_next_kernel(OVERLAP)
    SLICE: tl.constexpr = BLOCK_IN // SLICES
    first = tl.program_id(0).to(tl.int64) * BLOCK_OUT
    line = tl.arange(0, 16)[None, :, None]
    w_output = first + line % BLOCK_OUT
    w_column = (tl.arange(0, SLICES)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]).to(tl.int64)
    W += (w_output + line // BLOCK_OUT * outputs) * w_row_stride + w_column * w_column_stride
    w = load_weights(W, (w_output < outputs) & (w_column < INPUTS))  # [SLICES, 16, SLICE]
    output = first + tl.arange(0, BLOCK_OUT)[None, :]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK_IN)[None, :].to(tl.int64)
    bias, value_bias = load_biases(BIAS, output, outputs, GATED)
    gain, shift = load_affine(NORM_GAIN, NORM_BIAS, column, column < INPUTS)
    wait_for_inputs(OVERLAP)

    live = (row < rows) & (output < outputs)
    x = tl.load(X + row * x_row_stride + column * x_column_stride, (row < rows) & (column < INPUTS), 0.0)
    residual = load_residual(RESIDUAL, row, output, residual_row_stride, residual_column_stride, live)
    if NORM:
        x = normalize_rows(x.to(tl.float32), column < INPUTS, gain, shift, eps, INPUTS, CENTERED).to(w.dtype)
    y = tl.sum(tl.dot(w, x.reshape(ROWS, SLICES, SLICE).permute(1, 2, 0)), 0).T  # [ROWS, 16]
    if GATED:
        y, value = y.reshape(ROWS, 2, BLOCK_OUT).permute(0, 2, 1).split()
    y = apply_activation(y + bias, ACTIVATION)
    if GATED:
        y *= value + value_bias
    tl.store(Y + row * outputs + output, y + residual, live)


@triton.jit(do_not_specialize=["rows"])
def streamed_kernel(
    X, W, BIAS, RESIDUAL, Y,
    outputs, x_row_stride, x_column_stride, w_row_stride, w_column_stride,
    residual_row_stride, residual_column_stride, rows,
    INPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Inputs of any width on tensor cores, with W streamed through shared memory. X is already normalised."""
    start_next_kernel(OVERLAP)
    output = tl.program_id(0).to(tl.int64) * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    row = tl.arange(0, ROWS)[:, None].to(tl.int64)
    bias, value_bias = load_biases(BIAS, output, outputs, GATED)
    wait_for_inputs(OVERLAP)

    live = (row < rows) & (output < outputs)
    residual = load_residual(RESIDUAL, row, output, residual_row_stride, residual_column_stride, live)
    y = tl.zeros((ROWS, BLOCK_OUT), tl.float32)
    y_lost, value, value_lost = y, y, y
    for start in range(0, INPUTS, BLOCK_IN):
        column = start + tl.arange(0, BLOCK_IN).to(tl.int64)
        in_inputs = column < INPUTS
        x_at = X + row * x_row_stride + column[None, :] * x_column_stride
        x = tl.load(x_at, (row < rows) & in_inputs[None, :], 0.0)
        w_at, in_w = W + column[:, None] * w_column_stride, in_inputs[:, None] & (output < outputs)
        y, y_lost = accumulate(x, load_weights(w_at + output * w_row_stride, in_w), y, y_lost, PRECISION)
        if GATED:
            value_w = load_weights(w_at + (outputs + output) * w_row_stride, in_w)
            value, value_lost = accumulate(x, value_w, value, value_lost, PRECISION)
    y = apply_activation(y + bias, ACTIVATION)
    if GATED:
        y *= value + value_bias
    tl.store(Y + row * outputs + output, y + residual, live)
