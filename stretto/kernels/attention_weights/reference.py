"""Attention that also returns its weights, in plain torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def attend_with_weights(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float, average: bool
) -> tuple[Tensor, Tensor]:
    scores = (q * scale) @ k.mT
    if mask is None:
        weights = scores.softmax(-1)
    else:
        bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf)
        blind = (bias == -math.inf).all(-1, keepdim=True)  # queries with no key, for which softmax has NaN
        weights = scores.add_(bias.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)
    weights = F.dropout(weights, dropout)
    return weights @ v, weights.mean(1) if average else weights
