"""Cross-entropy, of logits or of the linear layer that makes them, in plain torch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Criterion(NamedTuple):
    """The settings of torch's `CrossEntropyLoss`."""

    class_weight: Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0


def cross_entropy(logits: Tensor, target: Tensor, criterion: Criterion) -> Tensor:
    class_weight, ignore_index, reduction, smoothing = criterion
    return F.cross_entropy(
        logits, target, class_weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
    )


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, criterion: Criterion
) -> Tensor:
    """x: [rows, width]. 16-bit logits give an fp32 loss."""
    logits = F.linear(x, weight, bias)
    logits = logits.float() if logits.itemsize == 2 else logits
    if criterion.class_weight is not None:
        criterion = criterion._replace(class_weight=criterion.class_weight.to(logits.dtype))
    return cross_entropy(logits, target, criterion)
