from typing import Any

from torch import Tensor

from stretto.kernels import runtime
from stretto.kernels.embedding.kernel import embedding_kernel

BLOCK = 1024


def _output(tokens: Tensor, token_table: Tensor, *_: Any) -> Tensor:
    return token_table.new_empty(tokens.shape[0], token_table.shape[1])


@runtime.register(_output)
def embed(tokens: Tensor, token_table: Tensor, positions: Tensor, position_table: Tensor | None) -> Tensor:
    """Never overlapped: this launch is the full barrier that a step's overlapped kernels rely on."""
    y = _output(tokens, token_table)
    rows, width = y.shape
    second = token_table if position_table is None else position_table
    runtime.launch(
        embedding_kernel, (rows, runtime.ceil_div(width, BLOCK)),
        tokens.contiguous(), token_table, positions.contiguous(), position_table, y,
        token_table.shape[0], *token_table.stride(), second.shape[0], *second.stride(),
        WIDTH=width, BLOCK=BLOCK, num_warps=4,
    )  # fmt: skip
    return y
