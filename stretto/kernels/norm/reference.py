"""LayerNorm and RMSNorm over the last dimension, in plain torch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """A LayerNorm (`centered`) or an RMSNorm, as a value that other ops can fuse."""

    gain: Tensor | None
    bias: Tensor | None
    eps: float
    centered: bool


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.centered:
        return F.layer_norm(x, x.shape[-1:], norm.gain, norm.bias, norm.eps)
    y = F.rms_norm(x, x.shape[-1:], norm.gain, norm.eps)
    return y if norm.bias is None else y + norm.bias


def add_and_normalize(x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    total = x + residual
    return normalize(total, norm), total
