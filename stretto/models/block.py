"""The one transformer block, for whole sequences, prefill and decode."""

import torch
from torch import Tensor, nn

from stretto.kernels.attention import attention
from stretto.kernels.paged_attention import CacheLayer, decode_attention
from stretto.kernels.rotary import Rotation, rotate_and_store
from stretto.models.batch import Batch
from stretto.models.parameters import Normalization, Placement, Projection
from stretto.models.spec import LayerSpec, Spec


class Block(nn.Module):
    def __init__(self, spec: Spec, layer: LayerSpec, placement: Placement) -> None:
        super().__init__()
        self.spec, self.layer = spec, layer
        self.attention_norm = Normalization(spec.width, spec.norm_eps, spec.centered_norm, placement)
        self.qkv = Projection(spec.width, (spec.heads + 2 * spec.kv_heads) * spec.head_size, spec.qkv_bias, placement)
        self.query_gain = placement.parameter(spec.head_size) if spec.head_norm else None
        self.key_gain = placement.parameter(spec.head_size) if spec.head_norm else None
        self.out = Projection(spec.heads * spec.head_size, spec.width, spec.out_bias, placement)
        self.mlp_norm = Normalization(spec.width, spec.norm_eps, spec.centered_norm, placement)
        self.up = Projection(spec.width, spec.mlp_width * (2 if spec.gated else 1), spec.mlp_bias, placement)
        self.down = Projection(spec.mlp_width, spec.width, spec.mlp_bias, placement)

    def forward(self, x: Tensor, batch: Batch, rope_table: Tensor | None, cache: CacheLayer | None) -> Tensor:
        """x: [tokens, width]. When decoding a few rows, each of the five calls is one kernel."""
        spec, overlap = self.spec, batch.overlap
        rotation = Rotation(rope_table, self.query_gain, self.key_gain, spec.norm_eps)
        qkv = self.qkv(x, norm=self.attention_norm.value, overlap=overlap)
        attended = self.attend(qkv.unflatten(1, (-1, spec.head_size)), batch, rotation, cache)
        x = self.out(attended.flatten(1), residual=x, overlap=overlap)
        hidden = self.up(x, norm=self.mlp_norm.value, activation=spec.activation, gated=spec.gated, overlap=overlap)
        return self.down(hidden, residual=x, overlap=overlap)

    def attend(self, qkv: Tensor, batch: Batch, rotation: Rotation, cache: CacheLayer | None) -> Tensor:
        """Rotate, store and attend. qkv: [tokens, heads + 2 * kv heads, size]."""
        heads, paging, window, scale = self.spec.heads, batch.paging, self.layer.window, self.layer.attention_scale
        if cache is None or paging is None:
            q, k, v = rotate_and_store(qkv, heads, batch.positions, rotation)
            return attention(
                q, k, v, batch.queries, batch.queries, batch.longest, causal=True, window=window, scale=scale
            )

        # The first sequences have one token each, so these slices fit both rows and sequences.
        decoding, prefilling = slice(paging.decoding), slice(paging.decoding, None)
        parts = []
        if paging.decoding:
            keys = paging.keys.select(decoding)
            parts.append(
                decode_attention(
                    qkv[decoding], heads, cache, keys, paging.longest, rotation,
                    window=window, scale=scale, overlap=batch.overlap,
                )
            )  # fmt: skip
        if paging.decoding < len(qkv):
            positions, slots = batch.positions[prefilling], paging.slots[prefilling]
            q, _, _ = rotate_and_store(qkv[prefilling], heads, positions, rotation, cache.keys, cache.values, slots)
            queries, keys = batch.queries.select(prefilling), paging.keys.select(prefilling)
            if paging.decoding:
                queries = queries._replace(starts=queries.starts - paging.decoding)
            parts.append(
                attention(
                    q, cache.keys, cache.values, queries, keys, batch.longest, causal=True, window=window, scale=scale
                )
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts)
