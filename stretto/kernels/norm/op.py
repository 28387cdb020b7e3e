import math

from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.checks import expect
from stretto.kernels.norm import reference
from stretto.kernels.norm.reference import Norm

if backend.HAS_TRITON:
    from stretto.kernels.norm import launch

MAX_WIDTH = 32768  # a row must fit one program's registers


def normalize(x: Tensor, norm: Norm, *, overlap: bool = False) -> Tensor:
    """LayerNorm or RMSNorm over the last dimension."""
    if not _use_kernel(x, None, norm):
        return reference.normalize(x, norm)
    (y,) = launch.norm(_rows(x), None, *norm, overlap)
    return y.view(x.shape)


def add_and_normalize(x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum, in one pass over memory."""
    expect("residual", residual, x.shape, x.dtype)
    if not _use_kernel(x, residual, norm):
        return reference.add_and_normalize(x, residual, norm)
    y, total = launch.norm(_rows(x), _rows(residual), *norm, False)
    return y.view(x.shape), total.view(x.shape)


def check_norm(norm: Norm, width: int) -> None:
    expect("the norm's gain", norm.gain, (width,))
    expect("the norm's bias", norm.bias, (width,))


def _use_kernel(x: Tensor, residual: Tensor | None, norm: Norm) -> bool:
    check_norm(norm, x.shape[-1])
    limit = backend.Path.WIDE_ROW if x.shape[-1] > MAX_WIDTH else None
    return backend.use_kernel("norm", x, residual, norm.gain, norm.bias, limit=limit)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
