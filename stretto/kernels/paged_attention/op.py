import torch
from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.attention.op import check_extents, check_heads, head_limit
from stretto.kernels.attention.reference import Extents
from stretto.kernels.checks import expect
from stretto.kernels.paged_attention import reference
from stretto.kernels.paged_attention.reference import ARRIVAL_COUNTERS, CacheLayer
from stretto.kernels.rotary.op import check_projection
from stretto.kernels.rotary.reference import Rotation

if backend.HAS_TRITON:
    from stretto.kernels.paged_attention import launch


def decode_attention(
    qkv: Tensor,
    heads: int,
    cache: CacheLayer,
    extents: Extents,
    longest: int,
    rotation: Rotation,
    *,
    window: int | None = None,
    scale: float | None = None,
    overlap: bool = False,
) -> Tensor:
    """Rotate each sequence's one new token, write it to the cache, and attend. Gives [rows, heads, size].

    qkv: [rows, heads + 2 * kv heads, size]. The lengths in `extents` include the new token; a row of length 0 is
    filler, which writes nothing and gives 0. `longest` is the length to plan for, and does not limit the result.
    `overlap` promises that no kernel still in flight writes the extents or the earlier tokens' cache rows.
    """
    check_projection(qkv, heads, rotation, cache.keys, cache.values)
    check_extents(extents, len(qkv))
    expect("arrivals", cache.arrivals, (ARRIVAL_COUNTERS,), torch.int32)
    if extents.pages is None:
        raise ValueError("Decode attention needs extents with pages")
    scale = check_heads(heads, cache.keys, window, scale)
    if not backend.use_kernel("paged_attention", qkv, *cache, *extents, *rotation[:3], limit=head_limit(qkv.shape[2])):
        return reference.decode_attention(qkv, heads, cache, extents, rotation, window, scale)
    return launch.decode_attention(qkv, heads, cache, extents, longest, rotation, window, scale, overlap)
