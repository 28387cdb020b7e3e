"""Where each token of a packed forward pass belongs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stretto.kernels.attention import Extents
from stretto.kernels.paged_attention import Lineage


@dataclass(frozen=True)
class Paging:
    """How a batch reads and writes a KV cache. Reads and writes are apart, so sequences can share what they read."""

    keys: Extents  # each sequence's pages and length, this batch's tokens included
    slots: Tensor  # int32 [tokens]: where each token's key and value go
    longest: int  # the number of keys to plan for
    decoding: int  # this many sequences come first, and have one token each
    lineage: Lineage | None = None  # where some of those are beams


@dataclass(frozen=True)
class Source:
    """What cross-attention reads. One entry may cover the rows of several sequences, such as a request's beams."""

    queries: Extents
    longest: int
    keys: Extents  # pages of the cache, or rows of `states`
    longest_keys: int
    states: Tensor | None = None  # [source tokens, width]: the encoder's output, where there is no cache


@dataclass(frozen=True)
class Batch:
    """Activations are [tokens, width], with the sequences end to end and no padding."""

    positions: Tensor  # int32 [tokens]
    queries: Extents  # each sequence's rows
    longest: int  # the most rows that one sequence has
    paging: Paging | None = None
    source: Source | None = None
    token_types: Tensor | None = None  # [tokens]; None means type 0
    overlap: bool = False  # kernels may start early, because nothing in flight writes weights or this record

    @classmethod
    def from_mask(cls, mask: Tensor) -> "Batch":
        """The batch of a boolean mask's real tokens: [sequences, padded length]. Positions skip the padding."""
        lengths = mask.sum(1, dtype=torch.int32)
        starts = lengths.cumsum(0, dtype=torch.int32) - lengths
        return cls(mask.cumsum(1, dtype=torch.int32)[mask] - 1, Extents(starts, lengths), mask.shape[1])
