"""LayerNorm and RMSNorm. A call that torch refuses is passed to torch, to be refused in torch's words."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.kernels.norm import Norm, normalize
from stretto.nn.eager import leaves_norm_to_torch

# Older versions of torch leave RMSNorm in its input's dtype under CUDA autocast.
_AUTOCAST_WIDENS_RMS = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm` on our kernels."""
    if leaves_norm_to_torch(input):
        return torch.layer_norm(input, normalized_shape, weight, bias, eps)
    widens = _autocast_widens(input)
    if not (_fits(input, normalized_shape, weight, bias) and (widens or _dtypes_agree(input, weight, bias))):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    return _normalize(input, len(normalized_shape), Norm(weight, bias, eps, True), widens)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm` on our kernels."""
    one_kernel = weight is None or weight.dtype == input.dtype  # with mixed dtypes torch launches several
    if (one_kernel and leaves_norm_to_torch(input)) or not _fits(input, normalized_shape, weight, None):
        return torch.rms_norm(input, normalized_shape, weight, eps)
    norm = Norm(weight, None, _rms_eps(eps, input.dtype), False)
    return _normalize(input, len(normalized_shape), norm, _AUTOCAST_WIDENS_RMS and _autocast_widens(input))


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on our kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on our kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


def norm_of(module: torch.nn.LayerNorm | torch.nn.RMSNorm, dtype: torch.dtype) -> Norm:
    """What the kernels need to stand in for this module, on inputs of this dtype."""
    if isinstance(module, torch.nn.LayerNorm):
        return Norm(module.weight, module.bias, module.eps, True)
    return Norm(module.weight, None, _rms_eps(module.eps, dtype), False)


def _rms_eps(eps: float | None, dtype: torch.dtype) -> float:
    """The default is that of the dtype in which torch computes, which is never narrower than fp32."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps if eps is None else eps


def _autocast_widens(x: Tensor) -> bool:
    """Whether autocast gives a norm of x in fp32. On a CPU it leaves norms alone."""
    return x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype != torch.float64


def _fits(x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether the shapes are ones that torch takes, of a dense tensor of real numbers."""
    if x.is_nested or not (isinstance(normalized_shape, (tuple, list)) and normalized_shape and x.is_floating_point()):
        return False
    shape = tuple(normalized_shape)
    return (
        x.shape[-len(shape) :] == shape
        and (weight is None or weight.shape == shape)
        and (bias is None or bias.shape == shape)
    )


def _dtypes_agree(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """torch's LayerNorm takes parameters of the input's dtype and, on a CPU, fp32 ones with a 16-bit input."""
    first = bias if weight is None else weight
    if first is None:
        return True
    if bias is not None and bias.dtype != first.dtype:
        return False
    return first.dtype == x.dtype or (x.is_cpu and x.itemsize == 2 and first.dtype == torch.float32)


def _normalize(x: Tensor, dimensions: int, norm: Norm, widens: bool) -> Tensor:
    dtype = torch.float32 if widens else None
    if dimensions == 1:
        return normalize(x, norm, dtype=dtype)
    gain, bias = (None if vector is None else vector.flatten() for vector in (norm.gain, norm.bias))
    return normalize(x.flatten(-dimensions), Norm(gain, bias, norm.eps, norm.centered), dtype=dtype).view(x.shape)
