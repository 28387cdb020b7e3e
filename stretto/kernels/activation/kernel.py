import triton
import triton.language as tl


@triton.jit
def apply_activation(x, ACTIVATION: tl.constexpr):
    """x is fp32. An ACTIVATION of None is the identity."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # unlike a maximum, this keeps NaN
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh u) / 2 = sigmoid 2u
    return x


@triton.jit
def activation_kernel(
    X, Y, row_stride, column_stride,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Y: [rows, WIDTH]. A gated row of X holds WIDTH gates and then WIDTH values."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    row, column = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    X += row * row_stride
    y = apply_activation(tl.load(X + column * column_stride, live, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        y *= tl.load(X + (WIDTH + column) * column_stride, live, 0.0)
    tl.store(Y + row * WIDTH + column, y, live)
