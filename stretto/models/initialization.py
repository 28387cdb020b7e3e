"""The weights that a new model starts from."""

import torch
from torch import nn

from stretto.models.block import Block
from stretto.models.transformer import Transformer

USUAL_STD, USUAL_WIDTH = 0.02, 768  # GPT-2's and BERT's. Other widths keep the same size of activations


@torch.no_grad()
def initialize(model: nn.Module, generator: torch.Generator | None = None) -> None:
    """Gains are one, biases zero, and matrices normal."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    std = USUAL_STD * (USUAL_WIDTH / blocks[0].spec.width) ** 0.5 if blocks else USUAL_STD
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=std, generator=generator)
        else:
            parameter.fill_(0 if name.endswith("bias") else 1)
    if isinstance(model, Transformer) and model.spec.head and model.spec.head.tied and model.token_table is not None:
        model.token_table.div_(model.spec.head.scale)  # so that a scaled head's logits start as large as any other's
    for block in blocks:
        # Each branch adds less in a deeper model, so the residual stream grows as in a shallow one.
        for projection in (block.out, block.down):
            projection.weight.mul_((2 * len(block.spec.layers)) ** -0.5)
