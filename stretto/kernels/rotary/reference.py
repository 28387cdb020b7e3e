"""What happens to queries and keys between their projection and attention, in plain torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rotation(NamedTuple):
    """An RMSNorm of each head and then a rotary embedding, each optional. Lane i pairs with lane i + size / 2."""

    table: Tensor | None = None  # fp32 [positions, size]: the cosines of each position's angles, then the sines
    query_gain: Tensor | None = None  # [size]
    key_gain: Tensor | None = None
    eps: float = 0.0

    @property
    def is_identity(self) -> bool:
        return self.table is None and self.query_gain is None and self.key_gain is None


def rotate(qk: Tensor, heads: int, positions: Tensor, rotation: Rotation) -> Tensor:
    """qk: [tokens, query heads + key heads, size]."""
    x = qk
    if rotation.query_gain is not None:
        q = F.rms_norm(x[:, :heads], x.shape[-1:], rotation.query_gain, rotation.eps)
        x = torch.cat([q, F.rms_norm(x[:, heads:], x.shape[-1:], rotation.key_gain, rotation.eps)], 1)
    if rotation.table is not None:
        cos, sin = rotation.table.index_select(0, positions)[:, None].chunk(2, -1)
        low, high = x.chunk(2, -1)
        x = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
    return x.to(qk.dtype)


def rotate_and_store(
    qkv: Tensor,
    heads: int,
    positions: Tensor,
    rotation: Rotation,
    keys: Tensor | None,
    values: Tensor | None,
    slots: Tensor | None,
) -> Tensor:
    values_start = (qkv.shape[1] + heads) // 2
    qk = rotate(qkv[:, :values_start], heads, positions, rotation)
    if keys is not None and values is not None and slots is not None:
        live = slots >= 0
        page, row = slots[live] // keys.shape[2], slots[live] % keys.shape[2]
        keys[page, :, row], values[page, :, row] = qk[live, heads:], qkv[live, values_start:]
    return qk
