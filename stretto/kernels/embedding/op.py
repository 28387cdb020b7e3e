from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.autograd import needs_gradient
from stretto.kernels.checks import expect
from stretto.kernels.embedding import reference

if backend.HAS_TRITON:
    from stretto.kernels.embedding import launch


def embed(
    tokens: Tensor,
    token_table: Tensor,
    positions: Tensor,
    position_table: Tensor | None = None,
    types: Tensor | None = None,
    type_table: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """[tokens, width]: each token's entry times `scale`, plus those of its position and type where there are tables.

    Without `types`, every token has type 0.
    """
    expect("tokens", tokens, (None,))
    expect("token_table", token_table, (None, None))
    for name, indices, table in (("position", positions, position_table), ("type", types, type_table)):
        expect(f"{name}s", indices, tokens.shape)
        expect(f"{name}_table", table, (None, token_table.shape[1]), token_table.dtype)
    lookups = (tokens, token_table, positions, position_table, types, type_table)
    limit = backend.Path.LOOKUP if needs_gradient(token_table, position_table, type_table) else None
    if not backend.use_kernel("embedding", token_table, *lookups, limit=limit):
        return reference.embed(*lookups, scale)
    return launch.embed(*lookups, float(scale))
