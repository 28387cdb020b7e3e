"""The architecture of a model, in terms that name no family."""

from dataclasses import dataclass

import torch

from stretto.models.rope import Rope


@dataclass(frozen=True)
class LayerSpec:
    """What may differ between the layers of one model."""

    window: int | None = None
    attention_scale: float | None = None  # None is 1 / sqrt(head size)


@dataclass(frozen=True, kw_only=True)
class Spec:
    vocabulary: int
    context: int
    width: int
    layers: tuple[LayerSpec, ...]
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    activation: str
    gated: bool
    centered_norm: bool  # LayerNorm with a bias, or else RMSNorm without
    norm_eps: float
    rope: Rope | None  # None means learned positions
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norm: bool = False  # an RMSNorm of each query and key head
    has_head: bool = True
    tied_head: bool
    half_dtype: torch.dtype  # the 16-bit type that this family's activations are safe in

    @property
    def parameter_count(self) -> int:
        """The weights in matrices. Biases and gains add under a thousandth."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        mlp = (3 if self.gated else 2) * self.mlp_width
        tables = self.vocabulary * (2 if self.has_head and not self.tied_head else 1) + (
            0 if self.rope else self.context
        )
        return self.width * (len(self.layers) * (attention + mlp) + tables)
