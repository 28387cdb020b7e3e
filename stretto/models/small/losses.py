"""The loss of each head. Logits are fp32, and their sequences start at 0."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.models.head import IGNORED_LABEL, check_ids
from stretto.models.small.config import Config
from stretto.models.small.padding import Padding
from stretto.nn.loss import cross_entropy

BLANK = 0


def checked_labels(config: Config, labels: Tensor, inputs: Tensor, padding: Padding | None) -> Tensor:
    """The labels on the inputs' device, and aligned with them. One value an output may come without its dimension."""
    rows = list(inputs.shape[: 1 if config.head in ("sequence", "ctc") else 2])
    if config.problem != "single_label":
        labels = labels[..., None] if config.outputs == 1 and labels.ndim == len(rows) else labels
        if list(labels.shape) != [*rows, config.outputs]:
            raise ValueError(f"labels must have the shape {[*rows, config.outputs]}, not {list(labels.shape)}")
        labels = labels.to(inputs.device, torch.float32)
        return labels if padding is None or config.head == "sequence" else padding.align(labels)

    shape = [*rows, labels.shape[-1] if labels.ndim == 2 else "longest"] if config.head == "ctc" else rows
    if list(labels.shape) != shape or labels.is_floating_point():
        raise ValueError(f"labels must be integers of shape {shape}, not {labels.dtype} {list(labels.shape)}")
    labels = labels.to(inputs.device, torch.int64)
    if padding is not None and len(rows) == 2:
        labels = padding.align(labels, IGNORED_LABEL)
    check_ids("labels", labels.masked_fill(labels == IGNORED_LABEL, 0), config.outputs)
    return labels


def loss(config: Config, logits: Tensor, labels: Tensor, padding: Padding | None) -> Tensor:
    """The mean over every value that has a label."""
    if config.head == "ctc":
        return _ctc(logits, labels, padding)
    live = None if padding is None or config.head == "sequence" else padding.live
    if config.head == "next":
        logits, labels, live = logits[:, :-1], labels[:, 1:], None if live is None else live[:, 1:]
    if config.problem == "single_label":
        return cross_entropy(logits.flatten(0, -2), labels.flatten(), ignore_index=IGNORED_LABEL)
    distance = F.mse_loss if config.problem == "regression" else F.binary_cross_entropy_with_logits
    if live is None:
        return distance(logits, labels)
    return distance(logits, labels, reduction="none").mean(2).where(live, 0).sum() / live.sum()


def _ctc(logits: Tensor, labels: Tensor, padding: Padding | None) -> Tensor:
    """torch's mean: each sequence's loss is first divided by its number of labels."""
    targets = Padding(labels != IGNORED_LABEL)
    labels = targets.align(labels, BLANK)
    lengths = torch.full_like(targets.lengths, logits.shape[1]) if padding is None else padding.lengths
    if ((labels == BLANK) & targets.live).any():
        raise ValueError(f"labels holds {BLANK}, which is CTC's blank. Pad labels with {IGNORED_LABEL}")
    needed = targets.lengths + ((labels[:, 1:] == labels[:, :-1]) & targets.live[:, 1:]).sum(1)  # a blank parts twins
    if len(short := (needed > lengths).nonzero()):
        row = int(short[0])
        raise ValueError(f"The labels of sequence {row} need {needed[row]} elements, but it has {lengths[row]}")
    return F.ctc_loss(logits.log_softmax(2).transpose(0, 1), labels, lengths, targets.lengths, BLANK)
