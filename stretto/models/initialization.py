"""The weights that a new model starts from."""

import torch
from torch import nn

from stretto.models.block import Block
from stretto.models.parameters import ModelWeight, QuantizedMatrix, named_weights
from stretto.models.transformer import Transformer
from stretto.models.weights import row_chunks

USUAL_STD, USUAL_WIDTH = 0.02, 768  # GPT-2's and BERT's. Other widths keep the same size of activations


@torch.no_grad()
def initialize(model: nn.Module, generator: torch.Generator | None = None) -> None:
    """Gains are one, biases zero, and matrices normal."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    std = USUAL_STD * (USUAL_WIDTH / blocks[0].spec.width) ** 0.5 if blocks else USUAL_STD
    for name, weight in named_weights(model).items():
        if isinstance(weight, QuantizedMatrix):
            for rows in row_chunks(weight.shape):
                chunk = torch.empty_like(weight.values[rows], dtype=torch.float32)
                weight.store(rows.start, chunk.normal_(std=std, generator=generator))
        elif weight.ndim > 1:
            weight.normal_(std=std, generator=generator)
        else:
            weight.fill_(0 if name.endswith("bias") else 1)
    if isinstance(model, Transformer) and model.spec.head and model.spec.head.tied and model.token_table is not None:
        # A scaled head's logits then start as large as any other's.
        _factor(model.token_table).div_(model.spec.head.scale)
    for block in blocks:
        # Each branch adds less in a deeper model, so the residual stream grows as in a shallow one.
        for projection in (block.out, block.down):
            _factor(projection.weight).mul_((2 * len(block.spec.layers)) ** -0.5)


def _factor(matrix: ModelWeight) -> torch.Tensor:
    """The tensor to multiply, so as to multiply the matrix."""
    return matrix.scales if isinstance(matrix, QuantizedMatrix) else matrix
