"""What a model predicts from its last state, and the loss of that prediction."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto.kernels.linear import linear
from stretto.kernels.norm import Norm
from stretto.models.parameters import Normalization, Placement, Projection
from stretto.models.spec import HeadSpec, StackSpec, Task

IGNORED_LABEL = -100


class Head(nn.Module):
    def __init__(self, spec: HeadSpec, body: StackSpec, vocabulary: int, placement: Placement) -> None:
        super().__init__()
        self.spec = spec
        outputs, width = (
            len(spec.labels) or vocabulary,
            body.input_width if spec.task is Task.MASKED_TOKEN else body.width,
        )
        self.dense = Projection(body.width, width, True, placement) if spec.dense_activation else None
        self.norm = Normalization(width, body.norm_eps, body.centered_norm, placement) if spec.dense_norm else None
        self.weight = None if spec.tied or spec.task is Task.POOLING else placement.parameter(outputs, width)
        self.bias = placement.parameter(outputs) if spec.bias else None

    @property
    def reads_first_row(self) -> bool:
        return self.spec.task in (Task.SEQUENCE_CLASS, Task.POOLING)

    def forward(self, x: Tensor, norm: Norm | None, token_table: Tensor | None, overlap: bool) -> Tensor:
        """fp32 logits for rows of the last state, to which `norm` has yet to be applied."""
        if self.dense is not None:
            x = self.dense(x, norm=norm, activation=self.spec.dense_activation, overlap=overlap)
            norm = None if self.norm is None else self.norm.value
        weight = token_table if self.spec.tied else self.weight
        if weight is None:
            return x
        logits = linear(x, weight, self.bias, norm=norm, float_output=True, overlap=overlap)
        return logits if self.spec.scale == 1 else logits * self.spec.scale

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One label for each row of logits: a class, or for regression and multiple labels, a value for each output."""
        if self.spec.task is Task.SEQUENCE_CLASS and len(self.spec.labels) == 1:
            return F.mse_loss(logits, labels.to(logits).view(logits.shape))
        if self.spec.multi_label or labels.is_floating_point():
            return F.binary_cross_entropy_with_logits(logits, labels.to(logits))
        labels = labels.to(torch.int64).view(len(logits))
        check_ids("labels", labels[labels != IGNORED_LABEL], logits.shape[1])
        return F.cross_entropy(logits, labels, ignore_index=IGNORED_LABEL)


def check_ids(name: str, ids: Tensor, count: int) -> None:
    outside = ids[(ids < 0) | (ids >= count)]
    if len(outside):
        raise ValueError(f"{name} holds the id {int(outside[0])}, outside the vocabulary of {count}")
