"""The layout of the KV cache. Which page belongs to whom is the engine's business."""

import torch

from stretto.kernels.paged_attention import CacheLayer, arrival_counters
from stretto.models.spec import StackSpec


def bytes_per_token(spec: StackSpec, dtype: torch.dtype) -> int:
    return len(spec.layers) * 2 * spec.kv_heads * spec.head_size * dtype.itemsize


def allocate_cache(
    spec: StackSpec, pages: int, page_size: int, device: torch.device, dtype: torch.dtype
) -> list[CacheLayer]:
    """One page number stands for the same tokens in every layer. Slots that hold no token are never read."""
    storage = torch.empty(
        len(spec.layers), 2, pages, spec.kv_heads, page_size, spec.head_size, device=device, dtype=dtype
    )
    arrivals = arrival_counters(device)
    return [CacheLayer(keys, values, arrivals) for keys, values in storage]
