from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.checks import expect
from stretto.kernels.embedding import reference

if backend.HAS_TRITON:
    from stretto.kernels.embedding import launch


def embed(tokens: Tensor, token_table: Tensor, positions: Tensor, position_table: Tensor | None = None) -> Tensor:
    """[tokens, width]: each token's row of `token_table`, plus its position's row of `position_table` if given."""
    expect("tokens", tokens, (None,))
    expect("positions", positions, tokens.shape)
    expect("token_table", token_table, (None, None))
    expect("position_table", position_table, (None, token_table.shape[1]), token_table.dtype)
    if not backend.use_kernel("embedding", token_table, tokens, positions, position_table):
        return reference.embed(tokens, token_table, positions, position_table)
    return launch.embed(tokens, token_table, positions, position_table)
