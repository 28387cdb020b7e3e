import triton
import triton.language as tl

from stretto.kernels.dropout.kernel import apply_dropout, load_seed
from stretto.kernels.primitives import is_half, load_tile


@triton.jit
def _bell(x):
    return tl.exp2(-0.7213475204444817 * x * x)  # exp(-x² / 2)


@triton.jit
def _normal_cdf(x, HALF: tl.constexpr):
    """For 16-bit results, Abramowitz and Stegun's 7.1.26: good to 1e-7, and short enough to keep up with memory."""
    if HALF:
        t = 1 / (1 + 0.2316418883 * tl.abs(x))
        tail = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
        tail *= _bell(x)
        cdf = tl.where(x < 0, tail, 1 - tail)
    else:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return cdf


@triton.jit
def _tanh_cdf(x):
    return tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh u) / 2 = sigmoid 2u


@triton.jit
def _tanh(x):
    """Near zero the sigmoid's form cancels, and the Taylor series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def apply_activation(x, ACTIVATION: tl.constexpr, HALF: tl.constexpr = False):
    """x is fp32. An ACTIVATION of None is the identity. HALF says that the result will be rounded to 16 bits."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps NaN
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= _normal_cdf(x, HALF)
    elif ACTIVATION == "gelu_tanh":
        x *= _tanh_cdf(x)
    elif ACTIVATION == "tanh":
        x = _tanh(x)
    return x


@triton.jit
def activation_backward(gradient, x, ACTIVATION: tl.constexpr, HALF: tl.constexpr = False):
    """The gradient of `apply_activation`'s input, from its output's."""
    if ACTIVATION == "relu":
        gradient = tl.where(x <= 0, 0.0, gradient)
    elif ACTIVATION == "silu":
        share = tl.sigmoid(x)
        gradient *= share * (1 + x * (1 - share))
    elif ACTIVATION == "gelu":
        gradient *= _normal_cdf(x, HALF) + 0.3989422804014327 * x * _bell(x)
    elif ACTIVATION == "gelu_tanh":
        share = _tanh_cdf(x)
        gradient *= share + share * (1 - share) * x * (1.5957691216057308 + 0.2140644488178007 * x * x)
    elif ACTIVATION == "tanh":
        y = _tanh(x)
        gradient *= 1 - y * y
    return gradient


@triton.jit
def _load_bias(BIAS, column, live):
    return 0.0 if BIAS is None else tl.load(BIAS + column, live, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def activation_kernel(
    X, BIAS, SEED, Y, rows, row_stride, column_stride, dropout,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Y: [rows, WIDTH]. A gated row of X holds WIDTH gates and then WIDTH values."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    HALF: tl.constexpr = is_half(X.dtype)
    program = tl.program_id(0).to(tl.int64)
    row, first_column = program // blocks * ROWS + tl.arange(0, ROWS)[:, None], program % blocks * BLOCK
    column = first_column + tl.arange(0, BLOCK)[None, :]
    in_width = column < WIDTH
    live = (row < rows) & in_width
    x = load_tile(X, row_stride, column_stride, row, column, live) + _load_bias(BIAS, column, in_width)
    y = apply_activation(x, ACTIVATION, HALF)
    if GATED:
        value = load_tile(X, row_stride, column_stride, row, WIDTH + column, live)
        y *= value + _load_bias(BIAS, WIDTH + column, in_width)
    tl.store(Y + row * WIDTH + column, apply_dropout(y, load_seed(SEED), dropout, row, first_column), live)


@triton.jit(do_not_specialize=["rows"])
def activation_backward_kernel(
    X, BIAS, SEED, DY, DX, SUMS, rows, row_stride, column_stride, dy_row_stride, dy_column_stride, dropout,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Persistent programs take turns at the rows of a block of columns.

    Each keeps its share of the bias's gradient in registers, and writes it to SUMS: [programs, X's width].
    """
    HALF: tl.constexpr = is_half(X.dtype)
    X_WIDTH: tl.constexpr = 2 * WIDTH if GATED else WIDTH
    program, first_column = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * BLOCK
    column = first_column + tl.arange(0, BLOCK)[None, :]
    in_width = column < WIDTH
    bias = _load_bias(BIAS, column, in_width)
    value_bias = _load_bias(BIAS, WIDTH + column, in_width) if GATED else 0.0
    seed = load_seed(SEED)
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)
    dvalue_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    for first_row in tl.range(program * ROWS, rows, tl.num_programs(1) * ROWS, num_stages=3):
        row = first_row + tl.arange(0, ROWS)[:, None].to(tl.int64)
        live = (row < rows) & in_width
        x = load_tile(X, row_stride, column_stride, row, column, live) + bias
        dy = load_tile(DY, dy_row_stride, dy_column_stride, row, column, live)
        dy = apply_dropout(dy, seed, dropout, row, first_column)
        if GATED:
            dvalue = dy * apply_activation(x, ACTIVATION, HALF)
            dy *= load_tile(X, row_stride, column_stride, row, WIDTH + column, live) + value_bias
            tl.store(DX + row * X_WIDTH + WIDTH + column, dvalue, live)
            dvalue_bias += dvalue
        dx = activation_backward(dy, x, ACTIVATION, HALF)
        tl.store(DX + row * X_WIDTH + column, dx, live)
        dbias += dx

    if SUMS is not None:
        SUMS += program * X_WIDTH + column
        tl.store(SUMS, tl.sum(dbias, 0, keep_dims=True), in_width)
        if GATED:
            tl.store(SUMS + WIDTH, tl.sum(dvalue_bias, 0, keep_dims=True), in_width)
