from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sinusoids:
    """The original Transformer's fixed position embeddings."""

    def table(self, context: int, width: int) -> Tensor:
        """[context, width]: the sines of each position's angles, then the cosines."""
        positions, lanes = (torch.arange(count, dtype=torch.float64, device="cpu") for count in (context, width))
        angles = positions[:, None] / 10000 ** (lanes // 2 * 2 / width)
        return torch.cat([angles[:, ::2].sin(), angles[:, 1::2].cos()], 1).float()
