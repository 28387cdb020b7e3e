"""One decoding step of attention over a paged cache, in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.kernels.attention.reference import Extents, gather
from stretto.kernels.rotary.reference import Rotation, rotate

ARRIVAL_COUNTERS = 1024


class CacheLayer(NamedTuple):
    keys: Tensor  # [pages, kv heads, page size, size]
    values: Tensor
    arrivals: Tensor  # from `arrival_counters`


def arrival_counters(device: torch.device) -> Tensor:
    """Where the programs that split one head's keys meet. Calls leave them zero, so one stream needs one set."""
    return torch.zeros(ARRIVAL_COUNTERS, dtype=torch.int32, device=device)


def decode_attention(
    qkv: Tensor, heads: int, cache: CacheLayer, extents: Extents, rotation: Rotation, window: int | None, scale: float
) -> Tensor:
    assert extents.pages is not None
    _, kv_heads, page_size, size = cache.keys.shape
    qk = rotate(qkv[:, : heads + kv_heads], heads, (extents.lengths - 1).clamp_(min=0), rotation)
    out = qkv.new_zeros(len(qkv), kv_heads, heads // kv_heads, size)
    for row, (start, length) in enumerate(zip(extents.starts.tolist(), extents.lengths.tolist(), strict=True)):
        if length == 0:
            continue
        page, place = int(extents.pages[start + (length - 1) // page_size]), (length - 1) % page_size
        cache.keys[page, :, place], cache.values[page, :, place] = qk[row, heads:], qkv[row, heads + kv_heads :]
        skipped, oldest = divmod(max(length - (window or length), 0), page_size)
        k, v = (
            gather(x, start + skipped, length - skipped * page_size, extents.pages)[None, :, oldest:]
            for x in (cache.keys, cache.values)
        )
        # The query heads that share a key head act as that head's queries, so its keys are read once.
        out[row] = F.scaled_dot_product_attention(qk[row, :heads].reshape(1, kv_heads, -1, size), k, v, scale=scale)[0]
    return out.flatten(1, 2)
