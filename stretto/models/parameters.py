"""Modules that hold the parameters of one op. They start uninitialised: a checkpoint or `randomize` fills them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stretto.kernels.linear import linear
from stretto.kernels.norm import Norm


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def parameter(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(torch.empty(shape, device=self.device, dtype=self.dtype))


class Normalization(nn.Module):
    """Has no forward of its own: the op that follows it fuses its `value`."""

    def __init__(self, width: int, eps: float, centered: bool, placement: Placement) -> None:
        super().__init__()
        self.eps = eps
        self.weight = placement.parameter(width)
        self.bias = placement.parameter(width) if centered else None

    @property
    def value(self) -> Norm:
        bias = self.bias
        return Norm(self.weight, bias, self.eps, centered=bias is not None)


class Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, placement: Placement) -> None:
        super().__init__()
        self.weight = placement.parameter(outputs, inputs)
        self.bias = placement.parameter(outputs) if bias else None

    def forward(self, x: Tensor, **fused: Any) -> Tensor:
        return linear(x, self.weight, self.bias, **fused)
