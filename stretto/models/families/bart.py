"""BART: a post-norm encoder-decoder with learned positions."""

from collections.abc import Iterator

import torch

from stretto.models.config import Config
from stretto.models.families import encoders
from stretto.models.families.family import Family, blocks, module
from stretto.models.spec import HeadSpec, Spec, StackSpec, Task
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


def read_spec(config: Config, task: Task | None) -> Spec:
    config.require("tie_word_embeddings", True)  # or else the encoder and decoder have token tables of their own
    config.require("normalize_before", False)
    return Spec(
        vocabulary=config.size("vocab_size"),
        encoder=_read_stack(config, "encoder"),
        body=_read_stack(config, "decoder"),
        start_token=config.integer("decoder_start_token_id", 2),
        pad_token=config.integer("pad_token_id", 1),
        head=HeadSpec(task=task, tied=True, bias=True) if task else None,
        half_dtype=torch.float16,
    )


def _read_stack(config: Config, side: str) -> StackSpec:
    return encoders.read_stack(
        config,
        *("d_model", f"{side}_attention_heads", f"{side}_layers", f"{side}_ffn_dim"),
        context=config.size("max_position_embeddings", 1024),
        position_offset=2,
        activation=config.activation("activation_function", "gelu"),
        norm_eps=1e-5,
        embedding_scale=config.size("d_model") ** 0.5 if config.flag("scale_embedding", False) else 1.0,
        causal=side == "decoder",
        cross_attention=side == "decoder",
    )


def weight_table(spec: Spec) -> Iterator[Weight]:
    assert spec.encoder is not None
    for ours, theirs, stack, names in (
        ("encoder", "encoder", spec.encoder, _BLOCK),
        ("body", "decoder", spec.body, _BLOCK | _CROSS),
    ):
        yield Weight(f"{ours}.embeddings.position_table", f"{theirs}.embed_positions.weight")
        yield from module(f"{ours}.embeddings.norm", f"{theirs}.layernorm_embedding")
        yield from blocks(ours, theirs + ".layers.{}", len(stack.layers), names, stack.width, bias=True)
    if spec.head:
        yield Weight("head.bias", "final_logits_bias", rows=None, optional=True)


BART = Family(
    read_spec=read_spec,
    weight_table=weight_table,
    tasks={"BartModel": None, "BartForConditionalGeneration": Task.NEXT_TOKEN},
    prefix="model.",
    token_tables=("shared.weight", "decoder.embed_tokens.weight", "encoder.embed_tokens.weight"),
    strays=r"final_logits_bias|(encoder|decoder)\.version",
)
