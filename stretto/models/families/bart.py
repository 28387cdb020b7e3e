"""BART, a post-norm encoder-decoder with learned positions, and Marian, which is the original Transformer."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from stretto.models.config import Config
from stretto.models.families import encoders
from stretto.models.families.family import Family, blocks, module
from stretto.models.sinusoids import Sinusoids
from stretto.models.spec import Dropout, HeadSpec, Spec, StackSpec, Task
from stretto.models.weights import Weight

_BLOCK = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": "self_attn.out_proj",
    "attention_norm": "self_attn_layer_norm",
    "up": "fc1",
    "down": "fc2",
    "mlp_norm": "final_layer_norm",
}
_CROSS = {
    "cross_query": "encoder_attn.q_proj",
    "cross_kv": ("encoder_attn.k_proj", "encoder_attn.v_proj"),
    "cross_out": "encoder_attn.out_proj",
    "cross_norm": "encoder_attn_layer_norm",
}


def _read_spec(config: Config, task: Task | None, **positions: Any) -> Spec:
    config.require("tie_word_embeddings", True)  # or else the encoder and decoder have token tables of their own
    config.require("normalize_before", False)
    return Spec(
        vocabulary=config.size("vocab_size"),
        encoder=_read_stack(config, "encoder", **positions),
        body=_read_stack(config, "decoder", **positions),
        start_token=config.integer("decoder_start_token_id", 2),
        pad_token=config.integer("pad_token_id", 1),
        head=HeadSpec(task=task, tied=True, bias=True) if task else None,
        half_dtype=torch.float16,
    )


def read_bart(config: Config, task: Task | None) -> Spec:
    return _read_spec(config, task, position_offset=2)


def read_marian(config: Config, task: Task | None) -> Spec:
    config.require("share_encoder_decoder_embeddings", True)
    for name in ("decoder_start_token_id", "pad_token_id"):
        config.integer(name)  # BART's defaults mean nothing here
    return _read_spec(config, task, positions=Sinusoids())


def _read_stack(config: Config, side: str, **positions: Any) -> StackSpec:
    rate, attention, activations = (
        config.rate("dropout", 0.1),
        config.rate("attention_dropout", 0),
        config.rate("activation_dropout", 0),
    )
    return encoders.read_stack(
        config,
        *("d_model", f"{side}_attention_heads", f"{side}_layers", f"{side}_ffn_dim"),
        context=config.size("max_position_embeddings", 1024),
        activation=config.activation("activation_function", "gelu"),
        norm_eps=1e-5,
        embedding_scale=config.size("d_model") ** 0.5 if config.flag("scale_embedding", False) else 1.0,
        causal=side == "decoder",
        cross_attention=side == "decoder",
        dropout=Dropout(rate, attention, rate, activations, rate),
        **positions,
    )


def weight_table(spec: Spec) -> Iterator[Weight]:
    assert spec.encoder is not None
    for ours, theirs, stack, names in (
        ("encoder", "encoder", spec.encoder, _BLOCK),
        ("body", "decoder", spec.body, _BLOCK | _CROSS),
    ):
        if stack.positions is None:
            yield Weight(f"{ours}.embeddings.position_table", f"{theirs}.embed_positions.weight")
            yield from module(f"{ours}.embeddings.norm", f"{theirs}.layernorm_embedding")
        yield from blocks(ours, theirs + ".layers.{}", len(stack.layers), names, stack.width, bias=True)
    if spec.head:
        yield Weight("head.bias", "final_logits_bias", rows=None, optional=True)


BART = Family(
    read_spec=read_bart,
    weight_table=weight_table,
    tasks={"BartModel": None, "BartForConditionalGeneration": Task.NEXT_TOKEN},
    prefix="model.",
    token_tables=("shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight"),
    outside_body=r"lm_head\.weight|final_logits_bias",
    strays=r"final_logits_bias|(encoder|decoder)\.(version|embed_positions\.weight)",
)
MARIAN = dataclasses.replace(BART, read_spec=read_marian, tasks={"MarianModel": None, "MarianMTModel": Task.NEXT_TOKEN})
