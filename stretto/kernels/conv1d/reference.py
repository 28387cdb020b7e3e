"""A one-dimensional convolution with its padding, activation and residual, in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from stretto.kernels.activation.reference import activate

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
    stride: int, dilation: int, groups: int, left: int, right: int, mode: str, activation: str | None,
) -> Tensor:  # fmt: skip
    """activation(convolution + bias) + residual, with x padded by `left` and `right` steps."""
    if left != right or mode != "zeros":
        x, left = F.pad(x, (left, right), "constant" if mode == "zeros" else mode), 0
    y = F.conv1d(x, weight, bias, stride, left, dilation, groups)
    y = y if activation is None else activate(y, activation)
    return y if residual is None else y + residual


def output_length(length: int, taps: int, stride: int, dilation: int, left: int, right: int) -> int:
    return (length + left + right - (taps - 1) * dilation - 1) // stride + 1
