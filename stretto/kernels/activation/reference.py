"""Activations, plain or gated, in plain torch."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def activate(x: Tensor, activation: str, gated: bool = False) -> Tensor:
    if not gated:
        return ACTIVATIONS[activation](x)
    width = x.shape[-1] // 2
    return ACTIVATIONS[activation](x[..., :width]) * x[..., width:]
