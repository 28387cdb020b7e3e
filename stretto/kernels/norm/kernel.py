import triton
import triton.language as tl

from stretto.kernels.overlap import start_next_kernel, wait_for_inputs


@triton.jit
def load_affine(GAIN, BIAS, columns, live):
    """A norm's gain and bias, or the identity where it has none."""
    gain = 1.0 if GAIN is None else tl.load(GAIN + columns, live, 0.0)
    bias = 0.0 if BIAS is None else tl.load(BIAS + columns, live, 0.0)
    return gain, bias


@triton.jit
def normalize_rows(x, live, gain, bias, eps, WIDTH: tl.constexpr, CENTERED: tl.constexpr):
    """x: [rows, block] in fp32, zero in the lanes past WIDTH. Those lanes stay zero."""
    if CENTERED:
        x = tl.where(live, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * gain + bias


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    X, RESIDUAL, GAIN, BIAS, Y, TOTAL,
    rows, x_row_stride, x_column_stride, residual_row_stride, residual_column_stride, eps,
    WIDTH: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program holds ROWS whole rows in registers, so each element is read once."""
    start_next_kernel(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    in_width = column < WIDTH
    live = (row < rows) & in_width
    gain, bias = load_affine(GAIN, BIAS, column, in_width)
    wait_for_inputs(OVERLAP)

    x = tl.load(X + row * x_row_stride + column * x_column_stride, live, 0.0)
    if RESIDUAL is not None:
        # The sum is rounded to the inputs' dtype first, so that Y is exactly the norm of TOTAL.
        x += tl.load(RESIDUAL + row * residual_row_stride + column * residual_column_stride, live, 0.0)
        tl.store(TOTAL + row * WIDTH + column, x, live)
    y = normalize_rows(x.to(tl.float32), in_width, gain, bias, eps, WIDTH, CENTERED)
    tl.store(Y + row * WIDTH + column, y, live)
