"""Token and learned position embeddings, in plain torch."""

import torch.nn.functional as F
from torch import Tensor


def embed(tokens: Tensor, token_table: Tensor, positions: Tensor, position_table: Tensor | None) -> Tensor:
    x = F.embedding(tokens, token_table)
    return x if position_table is None else x + F.embedding(positions, position_table)
