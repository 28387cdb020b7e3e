"""T5 and Flan-T5: a pre-norm encoder-decoder with relative position biases, no other bias, and unscaled attention."""

import dataclasses
from collections.abc import Iterator

import torch

from stretto.models.config import Config
from stretto.models.families.family import Family, blocks, module
from stretto.models.relative import RelativeBuckets
from stretto.models.spec import Dropout, HeadSpec, LayerSpec, Spec, StackSpec, Task
from stretto.models.weights import Weight

LEAST_CONTEXT = 2048  # relative positions set no limit, and these models are used well past their n_positions
_MLPS = {"relu": "relu", "gelu": "gelu", "gated-gelu": "gelu_tanh", "gated-silu": "silu", "gated-relu": "relu"}
_ATTENTION = {
    "qkv": ("0.SelfAttention.q", "0.SelfAttention.k", "0.SelfAttention.v"),
    "out": "0.SelfAttention.o",
    "attention_norm": "0.layer_norm",
}
_CROSS = {
    "cross_query": "1.EncDecAttention.q",
    "cross_kv": ("1.EncDecAttention.k", "1.EncDecAttention.v"),
    "cross_out": "1.EncDecAttention.o",
    "cross_norm": "1.layer_norm",
}


def read_spec(config: Config, task: Task | None) -> Spec:
    if (mlp := config.text("feed_forward_proj", "relu")) not in _MLPS:
        raise config.unsupported("feed_forward_proj")
    layer, width = LayerSpec(attention_scale=1.0), config.size("d_model")
    buckets = config.size("relative_attention_num_buckets", 32), config.size("relative_attention_max_distance", 128)
    rate = config.rate("dropout_rate", 0.1)
    encoder = StackSpec(
        context=max(config.size("n_positions", 1), LEAST_CONTEXT),
        width=width,
        layers=(layer,) * config.size("num_layers"),
        heads=config.size("num_heads"),
        kv_heads=config.size("num_heads"),
        head_size=config.size("d_kv"),
        mlp_width=config.size("d_ff"),
        activation=_MLPS[mlp],
        gated=mlp.startswith("gated"),
        causal=False,
        centered_norm=False,
        norm_eps=config.number("layer_norm_epsilon", 1e-6),
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
        positions=RelativeBuckets(*buckets),
        dropout=Dropout(*[rate] * len(dataclasses.fields(Dropout))),
    )
    layers = (layer,) * config.size("num_decoder_layers", len(encoder.layers))
    # A config saved anew says "tied" for every T5, and keeps what the old flag meant in scale_decoder_outputs.
    tied = config.flag("tie_word_embeddings", True)
    scale = width**-0.5 if config.flag("scale_decoder_outputs", tied) else 1.0
    return Spec(
        vocabulary=config.size("vocab_size"),
        encoder=encoder,
        body=dataclasses.replace(encoder, layers=layers, causal=True, cross_attention=True),
        start_token=config.integer("decoder_start_token_id", 0),
        pad_token=config.integer("pad_token_id", 0),
        head=HeadSpec(task=task, tied=tied, scale=scale, dropout=rate) if task else None,
        half_dtype=torch.bfloat16,  # activations pass fp16's limit
    )


def weight_table(spec: Spec) -> Iterator[Weight]:
    assert spec.encoder is not None
    for ours, theirs, stack in (("encoder", "encoder", spec.encoder), ("body", "decoder", spec.body)):
        block, count, mlp = theirs + ".block.{}.layer", len(stack.layers), 2 if stack.cross_attention else 1
        attention = _ATTENTION | _CROSS if stack.cross_attention else _ATTENTION
        up = [f"{mlp}.DenseReluDense.{name}" for name in (("wi_0", "wi_1") if stack.gated else ("wi",))]
        feed_forward = {"up": up, "down": f"{mlp}.DenseReluDense.wo", "mlp_norm": f"{mlp}.layer_norm"}
        yield Weight(f"{ours}.bucket_biases", f"{block.format(0)}.0.SelfAttention.relative_attention_bias.weight")
        yield from blocks(ours, block, count, attention, stack.heads * stack.head_size, bias=False)
        yield from blocks(ours, block, count, feed_forward, stack.mlp_width, bias=False)
        yield from module(f"{ours}.norm", f"{theirs}.final_layer_norm", bias=False)


T5 = Family(
    read_spec=read_spec,
    weight_table=weight_table,
    tasks={"T5Model": None, "T5ForConditionalGeneration": Task.NEXT_TOKEN, "T5WithLMHeadModel": Task.NEXT_TOKEN},
    prefix="",
    token_tables=("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    strays=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
)
