"""The architecture of a model, in terms that name no family."""

from dataclasses import dataclass
from enum import StrEnum

import torch

from stretto.errors import CheckpointError
from stretto.models.relative import RelativeBuckets
from stretto.models.rope import Rope
from stretto.models.sinusoids import Sinusoids


class Task(StrEnum):
    """What a head predicts."""

    NEXT_TOKEN = "next token"
    MASKED_TOKEN = "masked token"
    SEQUENCE_CLASS = "sequence class"  # of a text, a pair or an image, from one of its rows
    TOKEN_CLASS = "token class"
    POOLING = "pooling"  # no prediction: a transformed first row


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """An optional dense layer with an activation and a norm, and then the output matrix."""

    task: Task
    dense_activation: str | None = None  # None means no dense layer
    dense_norm: bool = False
    tied: bool = False  # the output matrix is the token table
    bias: bool = False
    scale: float = 1.0
    labels: tuple[str, ...] = ()  # the classes; a head with none predicts tokens
    problem: str = ""  # "regression" or "multi_label_classification", where the config names one
    dropout: float = 0.0  # before the output matrix


@dataclass(frozen=True)
class LayerSpec:
    """What may differ between the layers of one stack."""

    window: int | None = None
    attention_scale: float | None = None  # None is 1 / sqrt(head size)


@dataclass(frozen=True)
class Dropout:
    """Rates in training, by what is dropped."""

    embeddings: float = 0.0
    attention_weights: float = 0.0
    attention_output: float = 0.0
    activations: float = 0.0
    mlp_output: float = 0.0
    output: float = 0.0  # of an encoder, as the decoder reads it


@dataclass(frozen=True)
class Patches:
    """An image as a sequence: a class token, and then its square patches."""

    image_size: int
    patch_size: int
    channels: int


@dataclass(frozen=True, kw_only=True)
class StackSpec:
    """Embeddings and the layers over them: an encoder or a decoder."""

    context: int
    width: int
    layers: tuple[LayerSpec, ...]
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    activation: str
    gated: bool = False
    causal: bool = True
    cross_attention: bool = False
    repeats: int = 1  # consecutive layers that share one block's weights
    post_norm: bool = False  # norms follow learned embeddings and each residual sum, and there is no final one
    centered_norm: bool  # LayerNorm with a bias, or else RMSNorm without
    norm_eps: float
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norm: bool = False  # an RMSNorm of each query and key head
    positions: Rope | RelativeBuckets | Sinusoids | None = None  # None means a learned table
    position_offset: int = 0  # unused rows at the start of that table
    token_types: int = 0
    embedding_width: int | None = None  # where narrower embeddings are projected up to the width
    embedding_scale: float = 1.0
    patches: Patches | None = None
    dropout: Dropout = Dropout()

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise CheckpointError(
                f"config.json gives {self.heads} query heads, not a multiple of its {self.kv_heads} key heads"
            )

    @property
    def input_width(self) -> int:
        return self.embedding_width or self.width


@dataclass(frozen=True, kw_only=True)
class Spec:
    vocabulary: int  # 0 for a model of images
    body: StackSpec  # the only stack, or the decoder
    encoder: StackSpec | None = None
    start_token: int | None = None  # the decoder's first input, where there is an encoder
    pad_token: int = 0  # what that decoder reads in place of an ignored label
    head: HeadSpec | None
    half_dtype: torch.dtype  # the 16-bit type that this family's activations are safe in

    @property
    def task(self) -> Task | None:
        return self.head.task if self.head else None
