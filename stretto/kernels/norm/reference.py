"""LayerNorm and RMSNorm over the last dimension, in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """A LayerNorm (`centered`) or an RMSNorm, as a value that other ops can fuse."""

    gain: Tensor | None
    bias: Tensor | None
    eps: float
    centered: bool


def normalize(x: Tensor, norm: Norm, dtype: torch.dtype | None = None) -> Tensor:
    gain, bias, eps, centered = norm
    dtype = dtype or x.dtype
    if dtype != x.dtype or any(vector is not None and vector.dtype != x.dtype for vector in (gain, bias)):
        x = x.to(torch.promote_types(torch.promote_types(x.dtype, dtype), torch.float32))
        gain, bias = (None if vector is None else vector.to(x.dtype) for vector in (gain, bias))
    if centered:
        y = F.layer_norm(x, x.shape[-1:], gain, bias, eps)
    else:
        y = F.rms_norm(x, x.shape[-1:], gain, eps)
        y = y if bias is None else y + bias
    return y if y.dtype == dtype else y.to(dtype)


def add_and_normalize(
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    bias: Tensor | None,
    dropout: float,
    dtype: torch.dtype | None,
    post_norm: bool,
) -> tuple[Tensor, Tensor]:
    total = residual + F.dropout(x if bias is None else (x + bias).to(x.dtype), dropout)
    if not post_norm:
        return normalize(total, norm, dtype), total
    y = normalize(total, norm)
    return y.to(dtype or y.dtype), y
