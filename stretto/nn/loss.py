"""Cross-entropy, of logits or of the linear layer that makes them."""

import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from stretto.kernels import cross_entropy as op


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` on our kernels."""
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    return op.cross_entropy(input, target, op.Criterion(weight, ignore_index, reduction, label_smoothing))


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of `linear(input, linear_weight, linear_bias)`, without ever holding all of its logits.

    input: [..., width], and target: [...] holds class indices. `weight` weighs the classes. 16-bit inputs give fp32.
    """
    criterion = op.Criterion(weight, ignore_index, reduction, label_smoothing)
    return op.linear_cross_entropy(input, linear_weight, linear_bias, target, criterion)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on our kernels."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        criterion = op.Criterion(self.weight, self.ignore_index, self.reduction, self.label_smoothing)
        return op.cross_entropy(input, target, criterion)
