"""Activations, plain or gated, in plain torch."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
}


def activate(
    x: Tensor, activation: str, gated: bool = False, bias: Tensor | None = None, dropout: float = 0.0
) -> Tensor:
    if bias is not None:
        x = (x + bias).to(x.dtype)
    width = x.shape[-1] // 2
    y = ACTIVATIONS[activation](x[..., :width]) * x[..., width:] if gated else ACTIVATIONS[activation](x)
    return F.dropout(y, dropout) if dropout else y
