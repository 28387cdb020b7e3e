"""Relative position biases: one learned value for each head and each bucket of distances."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RelativeBuckets:
    count: int
    max_distance: int  # all keys this far away or farther share a bucket

    def of_distances(self, causal: bool) -> Tensor:
        """The bucket of each key position less query position, from -max_distance to max_distance.

        Half of a direction's buckets hold one distance each, and the rest grow geometrically.
        """
        signed = torch.arange(-self.max_distance, self.max_distance + 1, device="cpu")
        count = self.count if causal else self.count // 2
        distance, exact = (-signed).clamp(min=0) if causal else signed.abs(), count // 2
        growth = (distance.clamp(min=exact).float() / exact).log() / math.log(self.max_distance / exact)
        buckets = torch.where(distance < exact, distance, exact + (growth * (count - exact)).long()).clamp(
            max=count - 1
        )
        return buckets if causal else buckets + (signed > 0) * count
