"""Conv1d and its functional form."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from stretto.kernels.conv1d import conv1d, conv1d_step
from stretto.kernels.conv1d.op import check_extras

__all__ = ["Conv1d", "conv1d", "conv1d_step"]

WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)  # these recompute the weight, but only before `forward`


class Conv1d(torch.nn.Conv1d):
    """torch's Conv1d, which can also pad causally, apply an activation, add a residual, and run on a stream."""

    # On the class, so that a stock module becomes one of these by a change of its __class__.
    causal: bool = False
    activation: str | None = None
    keep_layout: bool = False

    def __init__(
        self, *args: Any, causal: bool = False, activation: str | None = None, keep_layout: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        check_extras(self.padding, self.padding_mode, causal, activation)
        self.causal, self.activation, self.keep_layout = causal, activation, keep_layout

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return conv1d(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups,
            padding_mode=self.padding_mode, causal=self.causal, activation=self.activation, residual=residual,
            keep_layout=self.keep_layout,
        )  # fmt: skip

    def step(
        self, input: Tensor, state: Tensor | None = None, *, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs for the next steps of a stream, and the state to pass with the steps after them."""
        if not self.causal or self.padding_mode != "zeros":
            raise ValueError("Only a Conv1d with causal=True and padding_mode='zeros' can run on a stream")
        for hook in self._forward_pre_hooks.values():
            if isinstance(hook, WEIGHT_HOOKS):
                hook(self, (input,))
        return conv1d_step(
            input, state, self.weight, self.bias, self.stride, self.dilation, self.groups,
            activation=self.activation, residual=residual,
        )  # fmt: skip

    def extra_repr(self) -> str:
        causal = ", causal=True" if self.causal else ""
        activation = f", activation={self.activation!r}" if self.activation else ""
        return super().extra_repr() + causal + activation + (", keep_layout=True" if self.keep_layout else "")
