"""One decoding step of attention over a paged cache, in plain torch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.kernels.attention.reference import Extents
from stretto.kernels.rotary.reference import Rotation, rotate

ARRIVAL_COUNTERS = 1024
GATHERED_ELEMENTS = 1 << 18  # keys copied out of the cache at once: few enough to stay in a core's own cache


class CacheLayer(NamedTuple):
    keys: Tensor  # [pages, kv heads, page size, size]
    values: Tensor
    arrivals: Tensor  # from `arrival_counters`


class Lineage(NamedTuple):
    """Lets beams share one list of pages. A beam's token n lies where a plain row's token `places[start + n]` would."""

    starts: Tensor  # int32 [rows]; -1 for a row that is not a beam
    places: Tensor  # int32


def arrival_counters(device: torch.device) -> Tensor:
    """Where the programs that split one head's keys meet. Calls leave them zero, so one stream needs one set."""
    return torch.zeros(ARRIVAL_COUNTERS, dtype=torch.int32, device=device)


def decode_attention(
    qkv: Tensor,
    heads: int,
    cache: CacheLayer,
    extents: Extents,
    rotation: Rotation,
    window: int | None,
    scale: float,
    relative_bias: Tensor | None,
    lineage: Lineage | None,
) -> Tensor:
    _, kv_heads, _, size = cache.keys.shape
    keys, values = cache.keys.view(-1, size), cache.values.view(-1, size)
    positions = (extents.lengths - 1).clamp_(min=0)
    qk = rotate(qkv[:, : heads + kv_heads], heads, positions, rotation)
    out = qkv.new_zeros(len(qkv), kv_heads, heads // kv_heads, size)
    seen = [min(length, window or length) for length in extents.lengths.tolist()]
    for group in _similar_rows(seen, GATHERED_ELEMENTS // (kv_heads * size)):
        rows = torch.tensor(group, device=qkv.device)
        # Keys are taken newest first. A shorter row repeats its first one, which the mask then hides.
        age = torch.arange(seen[group[0]], device=qkv.device)
        key = positions[rows, None] - age
        lines = _lines(cache, extents, lineage, rows, key.clamp(min=0))  # [rows, kv heads, keys]
        own = qk[rows]
        keys[lines[..., 0]], values[lines[..., 0]] = own[:, heads:], qkv[rows, heads + kv_heads :]

        bias = None
        if relative_bias is not None:
            reach = relative_bias.shape[1] // 2
            bias = relative_bias[:, (reach - age).clamp(min=0)].view(1, kv_heads, -1, len(age)).to(qkv.dtype)
        if seen[group[-1]] < len(age):
            bias = torch.where(key[:, None, None] < 0, -math.inf, qkv.new_zeros(()) if bias is None else bias)
        k, v = (x.index_select(0, lines.flatten()).view(*lines.shape, size) for x in (keys, values))
        # The query heads that share a key head act as that head's queries, so its keys are read once.
        q = own[:, :heads].reshape(len(group), kv_heads, -1, size)
        out[rows] = F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    return out.flatten(1, 2)


def _similar_rows(lengths: list[int], most_keys: int) -> Iterator[list[int]]:
    """The rows that have any keys, longest first, in groups that hold about `most_keys` once padded."""
    rows = sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row])
    while rows:
        count = max(most_keys // lengths[rows[0]], 1)
        yield rows[:count]
        rows = rows[count:]


def _lines(cache: CacheLayer, extents: Extents, lineage: Lineage | None, rows: Tensor, key: Tensor) -> Tensor:
    """Where each of these rows' keys lies in the cache seen as [lines, size], for each head."""
    assert extents.pages is not None
    _, kv_heads, page_size, _ = cache.keys.shape
    if lineage is not None:
        starts = lineage.starts[rows, None]
        key = torch.where(starts < 0, key, lineage.places[(starts + key) * (starts >= 0)])
    pages = extents.pages.take(extents.starts[rows, None] + key // page_size).long()
    first_head = pages * (kv_heads * page_size) + key % page_size
    return first_head[:, None] + torch.arange(0, kv_heads * page_size, page_size, device=key.device)[:, None]
