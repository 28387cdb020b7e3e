"""Attention over packed sequences, in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Extents(NamedTuple):
    """Where each sequence's tokens lie. All tensors are int32.

    Without `pages`, sequence i is rows `starts[i] : starts[i] + lengths[i]` of a [tokens, heads, size] tensor.
    With them, it fills the pages listed from `pages[starts[i]]` on, of a [pages, heads, page size, size] tensor.
    Sequences may share rows or pages.
    """

    starts: Tensor
    lengths: Tensor
    pages: Tensor | None = None

    def select(self, sequences: slice) -> "Extents":
        return Extents(self.starts[sequences], self.lengths[sequences], self.pages)


def gather(x: Tensor, start: int, length: int, pages: Tensor | None) -> Tensor:
    """One sequence's keys or values, as [heads, length, size]."""
    if pages is None:
        return x[start : start + length].transpose(0, 1)
    _, heads, page_size, size = x.shape
    blocks = pages[start : start + -(-length // page_size)] * heads + torch.arange(heads, device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, blocks.flatten()).view(heads, -1, size)[:, :length]


def attention(
    q: Tensor, k: Tensor, v: Tensor, queries: Extents, keys: Extents, causal: bool, window: int | None, scale: float
) -> Tensor:
    out = q.new_zeros(q.shape)
    extents = (queries.starts, queries.lengths, keys.starts, keys.lengths)
    for start, count, key_start, key_count in zip(*(values.tolist() for values in extents), strict=True):
        if count == 0 or key_count == 0:
            continue
        own_keys, own_values = (gather(x, key_start, key_count, keys.pages)[None] for x in (k, v))
        own_queries = q[start : start + count].transpose(0, 1)[None]
        square = causal and window is None and count == key_count  # torch's own causal flag needs no matrix
        mask = _causal_mask(count, key_count, window, q.device) if causal and not square else None
        attended = F.scaled_dot_product_attention(
            own_queries, own_keys, own_values, mask, is_causal=square, scale=scale, enable_gqa=True
        )
        out[start : start + count] = attended[0].transpose(0, 1)
    return out


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """The queries are the last tokens of the sequence whose keys these are."""
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return mask if window is None else mask.triu_(keys - queries - window + 1)
