import triton
import triton.language as tl

from stretto.kernels.dropout.kernel import apply_dropout, load_seed
from stretto.kernels.overlap import start_next_kernel, wait_for_inputs
from stretto.kernels.primitives import load_tile


@triton.jit
def load_affine(GAIN, BIAS, columns, live):
    """A norm's gain and bias, or the identity where it has none."""
    gain = 1.0 if GAIN is None else tl.load(GAIN + columns, live, 0.0)
    bias = 0.0 if BIAS is None else tl.load(BIAS + columns, live, 0.0)
    return gain, bias


@triton.jit
def standardize(x, live, eps, WIDTH: tl.constexpr, CENTERED: tl.constexpr):
    """x: [rows, block] in fp32, zero in the lanes past WIDTH. Gives rows of unit variance, and each row's scale."""
    if CENTERED:
        x = tl.where(live, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    return x * scale, scale


@triton.jit
def standardize_backward(gradient, unit, scale, WIDTH: tl.constexpr, CENTERED: tl.constexpr):
    """The gradient of `standardize`'s input, from its results and the gradient of its rows."""
    removed = unit * tl.sum(gradient * unit, 1, keep_dims=True)
    if CENTERED:
        removed += tl.sum(gradient, 1, keep_dims=True)
    return (gradient - removed * (1 / WIDTH)) * scale


@triton.jit
def normalize_rows(x, live, gain, bias, eps, WIDTH: tl.constexpr, CENTERED: tl.constexpr):
    """x: [rows, block] in fp32, zero in the lanes past WIDTH. Those lanes stay zero."""
    unit, _ = standardize(x, live, eps, WIDTH, CENTERED)
    return unit * gain + bias


@triton.jit
def _load_total(
    X, X_BIAS, SEED, RESIDUAL, x_row_stride, x_column_stride, residual_row_stride, residual_column_stride, dropout,
    row, first_column, column, live, WIDTH: tl.constexpr,
):  # fmt: skip
    """What is normalised: X, or `RESIDUAL + dropout(X + X_BIAS)`."""
    x = load_tile(X, x_row_stride, x_column_stride, row, column, live)
    if RESIDUAL is not None:
        residual = load_tile(RESIDUAL, residual_row_stride, residual_column_stride, row, column, live)
        if X_BIAS is not None:
            x += tl.load(X_BIAS + column, column < WIDTH, 0.0)
        x = apply_dropout(x, load_seed(SEED), dropout, row, first_column) + residual
        if X.dtype == RESIDUAL.dtype:  # round as the stored sum is rounded, so that backward sees the same rows
            x = x.to(X.dtype.element_ty).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    X, X_BIAS, SEED, RESIDUAL, GAIN, BIAS, STATISTICS, Y, Y_COPY, TOTAL,
    rows, x_row_stride, x_column_stride, residual_row_stride, residual_column_stride, dropout, eps,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program holds ROWS whole rows in registers, so each element is read once.

    Rows too wide for that come with their STATISTICS, and are split among programs. Y_COPY is Y in another dtype.
    """
    start_next_kernel(OVERLAP)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    row, first_column = program // blocks * ROWS + tl.arange(0, ROWS)[:, None], program % blocks * BLOCK
    column = first_column + tl.arange(0, BLOCK)[None, :]
    in_width = column < WIDTH
    live = (row < rows) & in_width
    gain, bias = load_affine(GAIN, BIAS, column, in_width)
    wait_for_inputs(OVERLAP)

    x = _load_total(
        X, X_BIAS, SEED, RESIDUAL, x_row_stride, x_column_stride, residual_row_stride, residual_column_stride, dropout,
        row, first_column, column, live, WIDTH,
    )  # fmt: skip
    at = row * WIDTH + column
    if TOTAL is not None:
        tl.store(TOTAL + at, x, live)
    if STATISTICS is None:
        y = normalize_rows(x, in_width, gain, bias, eps, WIDTH, CENTERED)
    else:
        y = (x - tl.load(STATISTICS + 4 * row)) * tl.load(STATISTICS + 4 * row + 1) * gain + bias
    tl.store(Y + at, y, live)
    if Y_COPY is not None:
        tl.store(Y_COPY + at, y, live)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    X, SEED, GAIN, STATISTICS, DY, DY_COPY, DTOTAL, DX, DRESIDUAL, SUMS,
    rows, x_row_stride, x_column_stride, dy_row_stride, dy_column_stride, copy_row_stride, copy_column_stride,
    total_row_stride, total_column_stride, dropout, eps,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, SUM_GAIN: tl.constexpr, SUM_BIAS: tl.constexpr,
    SUM_X_BIAS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Persistent programs take turns at the rows of X, which is what forward normalised.

    Each keeps its share of the vectors' gradients in registers, and writes it to SUMS: [programs, vectors, WIDTH].
    """
    program = tl.program_id(1).to(tl.int64)
    first_column = 0 if STATISTICS is None else tl.program_id(0).to(tl.int64) * BLOCK
    column = first_column + tl.arange(0, BLOCK)[None, :].to(tl.int64)
    in_width = column < WIDTH
    # Loaded as a whole tile. As one short row, it would lay the loop out with every thread repeating its neighbours.
    gain, _ = load_affine(GAIN, None, tl.broadcast_to(column, (ROWS, BLOCK)), in_width)
    seed = load_seed(SEED)
    dgain = tl.zeros((ROWS, BLOCK), tl.float32)
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)
    dx_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    for first_row in tl.range(program * ROWS, rows, tl.num_programs(1) * ROWS, num_stages=STAGES):
        row = first_row + tl.arange(0, ROWS)[:, None].to(tl.int64)
        live = (row < rows) & in_width
        x = load_tile(X, x_row_stride, x_column_stride, row, column, live)
        dy = load_tile(DY, dy_row_stride, dy_column_stride, row, column, live)
        if DY_COPY is not None:
            dy += load_tile(DY_COPY, copy_row_stride, copy_column_stride, row, column, live)
        if STATISTICS is None:
            # The rows past the end are zero. An eps of 0 would make them NaN, and the sums with them.
            unit, scale = standardize(x, in_width, tl.where(row < rows, eps, 1.0), WIDTH, CENTERED)
            dx = standardize_backward(dy * gain, unit, scale, WIDTH, CENTERED)
        else:
            ROW = STATISTICS + 4 * row
            scale = tl.load(ROW + 1)
            unit = (x - tl.load(ROW)) * scale
            dx = (dy * gain - tl.load(ROW + 2) - unit * tl.load(ROW + 3)) * scale
        if DTOTAL is not None:
            dx += load_tile(DTOTAL, total_row_stride, total_column_stride, row, column, live)
        if DRESIDUAL is not None:
            tl.store(DRESIDUAL + row * WIDTH + column, dx, live)
        dx = apply_dropout(dx, seed, dropout, row, first_column)
        tl.store(DX + row * WIDTH + column, dx, live)
        dgain += dy * unit
        dbias += dy
        dx_bias += dx

    SUMS += program * (SUM_GAIN + SUM_BIAS + SUM_X_BIAS) * WIDTH + column
    if SUM_GAIN:
        tl.store(SUMS, tl.sum(dgain, 0, keep_dims=True), in_width)
    if SUM_BIAS:
        tl.store(SUMS + SUM_GAIN * WIDTH, tl.sum(dbias, 0, keep_dims=True), in_width)
    if SUM_X_BIAS:
        tl.store(SUMS + (SUM_GAIN + SUM_BIAS) * WIDTH, tl.sum(dx_bias, 0, keep_dims=True), in_width)


@triton.jit
def norm_statistics_kernel(
    X, X_BIAS, SEED, RESIDUAL, GAIN, DY, DY_COPY, STATISTICS,
    x_row_stride, x_column_stride, residual_row_stride, residual_column_stride,
    dy_row_stride, dy_column_stride, copy_row_stride, copy_column_stride, dropout, eps,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program loops over one wide row. STATISTICS: [rows, 4] gets its mean and scale and, given DY, the means of
    the unit row's gradient and of that gradient's product with the unit row.
    """
    row = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    mean = tl.zeros((1, 1), tl.float32)
    # The mean has a pass of its own, since the variance as a difference of moments would cancel.
    for final in tl.static_range(0 if CENTERED else 1, 2):
        moment = tl.zeros((1, BLOCK), tl.float32)
        gradients = tl.zeros((1, BLOCK), tl.float32)
        products = tl.zeros((1, BLOCK), tl.float32)
        for first_column in range(0, WIDTH, BLOCK):
            column = first_column + tl.arange(0, BLOCK)[None, :].to(tl.int64)
            live = column < WIDTH
            x = _load_total(
                X, X_BIAS, SEED, RESIDUAL, x_row_stride, x_column_stride, residual_row_stride, residual_column_stride,
                dropout, row, first_column, column, live, WIDTH,
            )  # fmt: skip
            x = tl.where(live, x - mean, 0.0)
            moment += x * x if final else x
            if final and DY is not None:
                gain, _ = load_affine(GAIN, None, column, live)
                dy = load_tile(DY, dy_row_stride, dy_column_stride, row, column, live)
                dy = (dy + load_tile(DY_COPY, copy_row_stride, copy_column_stride, row, column, live)) * gain
                gradients += dy
                products += dy * x
        if not final:
            mean = tl.sum(moment, 1, keep_dims=True) / WIDTH

    scale = tl.rsqrt(tl.sum(moment, 1, keep_dims=True) / WIDTH + eps)
    STATISTICS += 4 * row
    tl.store(STATISTICS, mean)
    tl.store(STATISTICS + 1, scale)
    if DY is not None:
        tl.store(STATISTICS + 2, tl.sum(gradients, 1, keep_dims=True) / WIDTH if CENTERED else 0.0)
        tl.store(STATISTICS + 3, tl.sum(products, 1, keep_dims=True) / WIDTH * scale)
