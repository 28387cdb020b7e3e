# mypy: ignore-errors
"""A large product with bias and exact GELU in its epilogue, which cuBLAS has only in the tanh approximation."""

import triton
import triton.language as tl


@triton.jit
def fitted_gelu(x, HARDWARE_TANH: tl.constexpr):
    """Erf GELU to within 3e-5, through one tanh of an odd polynomial that fits atanh(erf(x / sqrt 2)).

    `tl.erf` would cost as much as the separate kernel that this saves.
    """
    square = tl.minimum(x * x, 36.0)  # past this the fit turns round, and tanh is 1 anyway
    inner = x * (0.797507884 + square * (0.037005646 - 0.000351517 * square))
    if HARDWARE_TANH:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    else:
        tanh = 2 * tl.sigmoid(2 * inner) - 1
    return 0.5 * x * (1 + tanh)


@triton.jit
def gelu_matmul_kernel(
    BIAS, X, W, Y,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
    HARDWARE_TANH: tl.constexpr,
):  # fmt: skip
    """X, W and Y are tensor descriptors, which pad loads and clip stores. Neighbouring programs share rows of X."""
    blocks: tl.constexpr = (OUTPUTS + BLOCK_OUT - 1) // BLOCK_OUT
    row, first = tl.program_id(0) // blocks * ROWS, tl.program_id(0) % blocks * BLOCK_OUT
    y = tl.zeros((ROWS, BLOCK_OUT), tl.float32)
    for start in range(0, INPUTS, BLOCK_IN):
        y = tl.dot(X.load([row, start]), W.load([first, start]).T, y)
    output = first + tl.arange(0, BLOCK_OUT)
    y += tl.load(BIAS + output, output < OUTPUTS, 0.0)[None, :]
    Y.store([row, first], fitted_gelu(y, HARDWARE_TANH).to(Y.dtype))
