import torch
from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.activation.op import activate, check_activation
from stretto.kernels.autograd import is_autocast, needs_gradient
from stretto.kernels.checks import expect
from stretto.kernels.linear.product import SMALL_MATRIX, is_plain_inference, product
from stretto.kernels.linear.quantized import Matrix, parts
from stretto.kernels.norm.op import check_norm, normalize
from stretto.kernels.norm.reference import Norm

if backend.HAS_TRITON:
    from stretto.kernels.linear import launch

MAX_ROWS = 64  # of a small matrix, where the launches that fusing saves count for most
MAX_ROWS_OF_LARGE_MATRIX = 16
_NO_NORM = Norm(None, None, 0.0, False)


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    float_output: bool = False,
    overlap: bool = False,
) -> Tensor:
    """`activation(norm(x) @ weight.T + bias) + residual`, for x: [rows, inputs].

    A few rows run as one fused kernel, or two where the norm is too wide to repeat in every program.
    More rows, a gradient or autocast run our norm and activation kernels around cuBLAS.
    `gated` weights hold the gates' rows and then the values'. `float_output` keeps 16-bit products in fp32.
    `overlap` promises that no kernel still in flight writes the weights (see `stretto.kernels.overlap`).
    """
    expect("x", x, (None, None))
    rows, inputs = x.shape
    matrix, (weight, scales) = weight, parts("weight", weight)
    expect("weight", weight, (None, inputs))
    expect("bias", bias, weight.shape[:1])
    expect("residual", residual, (rows, weight.shape[0] // (2 if gated else 1)))
    if activation is not None or gated:
        check_activation(activation, gated, weight.shape[0])
    fused_norm = _NO_NORM if norm is None else norm
    check_norm(fused_norm, inputs)

    tensors = (x, weight, bias, residual, fused_norm.gain, fused_norm.bias)
    few = rows <= (MAX_ROWS if weight.numel() <= SMALL_MATRIX else MAX_ROWS_OF_LARGE_MATRIX)
    casts = is_autocast(x)
    limit = None if few and not casts and not needs_gradient(*tensors) else backend.Path.CUBLAS
    if not few and activation == "gelu" and not (gated or float_output) and _fuses_gelu(x, weight, bias, *tensors[3:]):
        limit = None
    limit = limit if scales is None else backend.Path.CUBLAS
    if backend.use_kernel("linear", *tensors, limit=limit):
        expect("weight", weight, weight.shape, x.dtype)
        if few:
            fused = (activation, residual, norm is not None, *fused_norm)
            return launch.linear(x, weight, gated, float_output, bias, *fused, overlap)
        assert bias is not None
        y = launch.gelu_matmul(x if norm is None else normalize(x, norm), weight, bias)
    else:
        if norm is not None:
            x = normalize(x, norm, dtype=torch.get_autocast_dtype(x.device.type) if casts else None)
        if activation is None:
            y = product(x, matrix, bias, float_output)
        else:  # this kernel's backward pass sums the bias's gradient on its way
            y = activate(product(x, matrix, None, float_output), activation, gated=gated, bias=bias)
    return y if residual is None else y + residual


def _fuses_gelu(x: Tensor, weight: Tensor, bias: Tensor | None, *others: Tensor | None) -> bool:
    """Whether many rows take our own product, which has GELU in its epilogue."""
    if bias is None or backend.path_for(x.device, x.dtype) is not backend.Path.TRITON:
        return False
    return is_plain_inference(x, weight, bias, *others) and launch.fuses_gelu(x, weight)
