import torch
from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.attention import reference
from stretto.kernels.attention.reference import Extents
from stretto.kernels.checks import expect

if backend.HAS_TRITON:
    from stretto.kernels.attention import launch

MAX_HEAD_SIZE = 256


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Extents,
    keys: Extents,
    longest: int,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attention of each sequence's queries, q: [tokens, heads, size], to its own keys, packed or paged.

    `longest` bounds the queries of one sequence, so that no length is read on the host. Under `causal` the queries
    are the last tokens of their keys' sequence, and each sees `window` keys at most, its own included.
    A query with no allowed key gives 0. Rows of q that are in no sequence give undefined rows.
    """
    expect("q", q, (None, None, None))
    _, heads, size = q.shape
    expect("k", k, (None, None, size) if keys.pages is None else (None, None, None, size), q.dtype)
    expect("v", v, k.shape, q.dtype)
    check_extents(queries, len(queries.starts))
    check_extents(keys, len(queries.starts))
    if window is not None and not causal:
        raise ValueError("A sliding window needs causal=True")
    scale = check_heads(heads, k, window, scale)
    if not backend.use_kernel("attention", q, k, v, *queries, *keys, limit=head_limit(size)):
        return reference.attention(q, k, v, queries, keys, causal, window, scale)
    return launch.attention(q, k, v, queries.starts, queries.lengths, *keys, longest, causal, window, scale)


def check_extents(extents: Extents, sequences: int) -> None:
    expect("starts", extents.starts, (sequences,), torch.int32)
    expect("lengths", extents.lengths, (sequences,), torch.int32)
    expect("pages", extents.pages, (None,), torch.int32)


def check_heads(heads: int, k: Tensor, window: int | None, scale: float | None) -> float:
    """Check what the attention ops have in common, and return the scale of the scores."""
    if k.shape[1] == 0 or heads % k.shape[1]:
        raise RuntimeError(f"{heads} query heads cannot be shared out among {k.shape[1]} key heads")
    if k.ndim == 4 and k.shape[2].bit_count() != 1:
        raise RuntimeError(f"The page size must be a power of two, not {k.shape[2]}")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    if scale is not None and not scale > 0:
        raise ValueError(f"scale must be positive, not {scale}")
    return k.shape[-1] ** -0.5 if scale is None else scale


def head_limit(size: int) -> backend.Path | None:
    return backend.Path.WIDE_HEAD if size > MAX_HEAD_SIZE else None
