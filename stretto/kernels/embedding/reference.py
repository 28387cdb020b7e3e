"""Token, learned position and token type embeddings, in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from stretto.kernels.linear.quantized import Matrix, Quantized, dequantize


def embed(
    tokens: Tensor,
    token_table: Matrix,
    positions: Tensor,
    position_table: Tensor | None,
    types: Tensor | None,
    type_table: Tensor | None,
    scale: float,
) -> Tensor:
    if isinstance(token_table, Quantized):
        values, scales, dtype = token_table
        x = dequantize(Quantized(values.index_select(0, tokens), scales.index_select(0, tokens), dtype))
    else:
        x = F.embedding(tokens, token_table)
    if scale != 1:
        x = x * scale
    if type_table is not None:
        x = x + (type_table[0] if types is None else F.embedding(types, type_table))
    return x if position_table is None else x + F.embedding(positions, position_table)
