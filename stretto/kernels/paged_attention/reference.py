"""One decoding step of attention over a paged cache, in plain torch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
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
    run: int,
    rotation: Rotation,
    window: int | None,
    scale: float,
    relative_bias: Tensor | None,
    lineage: Lineage | None,
) -> Tensor:
    _, kv_heads, _, size = cache.keys.shape
    keys, values, device = cache.keys.view(-1, size), cache.values.view(-1, size), qkv.device
    lengths = extents.lengths.tolist()
    positions = [position for length in lengths for position in range(max(length - run, 0), max(length, run))]
    qk = rotate(qkv[:, : heads + kv_heads], heads, torch.tensor(positions, device=device).int(), rotation)
    # [sequences, kv heads, run, ...]. The query heads that share a key head act as its queries, so it is read once.
    q = qk[:, :heads].view(len(lengths), run, kv_heads, heads // kv_heads, size).transpose(1, 2)
    new = [x.view(len(lengths), run, kv_heads, size).transpose(1, 2) for x in (qk[:, heads:], qkv[:, -kv_heads:])]
    out = torch.zeros_like(q)
    seen = [min(length, (window or length) + run - 1) for length in lengths]
    for group in _similar_rows(seen, GATHERED_ELEMENTS // (kv_heads * size)):
        rows = slice(group[0], group[0] + 1) if len(group) == 1 else torch.tensor(group, device=device)
        # Every sequence's keys end together. A shorter one repeats its first, which the mask then hides.
        count = seen[group[0]]
        key = np.array([lengths[row] for row in group])[:, None] + np.arange(-count, 0)
        lines = torch.from_numpy(_lines(cache, extents, lineage, group, key.clip(0))).to(device)
        keys[lines[..., -run:]], values[lines[..., -run:]] = new[0][rows], new[1][rows]
        k, v = (x.index_select(0, lines.flatten()).view(*lines.shape, size) for x in (keys, values))

        bias = None
        if run > 1 or seen[group[-1]] < count or relative_bias is not None:
            age = np.arange(count - run, count)[:, None] - np.arange(count)  # [run, keys]
            hidden = (key[:, None] < 0) | (age < 0) | (age >= (window or count))
            bias = torch.from_numpy(np.where(hidden, -np.inf, 0)).to(qkv)[:, None, :, None]
            if relative_bias is not None:
                reach = relative_bias.shape[1] // 2
                by_head = relative_bias[:, (reach - age).clip(0, reach)].view(kv_heads, -1, run, count)
                bias = bias + by_head.transpose(1, 2).to(qkv.dtype)
            bias = bias.expand(-1, -1, -1, q.shape[3], -1).flatten(2, 3)
        attended = F.scaled_dot_product_attention(q[rows].flatten(2, 3), k, v, bias, scale=scale)
        out[rows] = attended.unflatten(2, (run, -1))
    return out.transpose(1, 2).reshape(len(qkv), heads, size)


def _similar_rows(lengths: list[int], most_keys: int) -> Iterator[list[int]]:
    """The rows that have any keys, longest first, in groups that hold about `most_keys` once padded."""
    rows = sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row])
    while rows:
        count = max(most_keys // lengths[rows[0]], 1)
        yield rows[:count]
        rows = rows[count:]


def _lines(
    cache: CacheLayer, extents: Extents, lineage: Lineage | None, rows: list[int], key: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Where these rows' keys lie in the cache seen as [lines, size]. Gives [rows, kv heads, keys].

    The arithmetic is NumPy's because, at these sizes, each of torch's calls costs several times more.
    """
    assert extents.pages is not None
    _, kv_heads, page_size, _ = cache.keys.shape
    if lineage is not None:
        starts = lineage.starts.numpy(force=True)[rows, None]
        key = np.where(starts < 0, key, lineage.places.numpy(force=True)[(starts + key) * (starts >= 0)])
    page, place = np.divmod(key, page_size)
    pages = extents.pages.numpy(force=True)[extents.starts.numpy(force=True)[rows, None] + page].astype(np.int64)
    return (pages * (kv_heads * page_size) + place)[:, None] + np.arange(0, kv_heads * page_size, page_size)[:, None]
