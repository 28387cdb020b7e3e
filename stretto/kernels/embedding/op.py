from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.autograd import needs_gradient
from stretto.kernels.checks import expect
from stretto.kernels.embedding import reference
from stretto.kernels.linear.quantized import Matrix, parts
from stretto.kernels.operands import dtype_limit

if backend.HAS_TRITON:
    from stretto.kernels.embedding import launch


def embed(
    tokens: Tensor,
    token_table: Matrix,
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
    values, scales = parts("token_table", token_table)
    expect("token_table", values, (None, None))
    for name, indices, table in (("position", positions, position_table), ("type", types, type_table)):
        expect(f"{name}s", indices, tokens.shape)
        expect(f"{name}_table", table, (None, values.shape[1]), token_table.dtype)
    others = (positions, position_table, types, type_table)
    limit = backend.Path.LOOKUP if needs_gradient(values, position_table, type_table) else None
    limit = dtype_limit(token_table.dtype) or limit
    if not backend.use_kernel("embedding", values if scales is None else scales, values, tokens, *others, limit=limit):
        return reference.embed(tokens, token_table, *others, scale)
    return launch.embed(tokens, values, token_table.dtype, scales, *others, float(scale))
