"""Llama and its kin: rotary positions, RMSNorm, grouped heads and a gated MLP."""

import dataclasses
from collections.abc import Callable, Iterator

import torch

from stretto.models.config import Config
from stretto.models.families.family import Family, decoder_tasks, module, read_decoder_head
from stretto.models.rope import read_rope
from stretto.models.spec import Dropout, LayerSpec, Spec, StackSpec, Task
from stretto.models.weights import Weight


def read_llama(config: Config) -> StackSpec:
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    spec = _read_shared(config, max_position_embeddings=2048)
    return dataclasses.replace(spec, qkv_bias=attention_bias, out_bias=attention_bias, mlp_bias=mlp_bias)


def read_mistral(config: Config) -> StackSpec:
    config.require("layer_types", [])
    spec = _read_shared(config, max_position_embeddings=131072, num_key_value_heads=8)
    return dataclasses.replace(spec, layers=(LayerSpec(_read_window(config)),) * len(spec.layers))


def read_qwen2(config: Config) -> StackSpec:
    spec = _read_shared(config, max_position_embeddings=32768, num_key_value_heads=32)
    return dataclasses.replace(spec, layers=_read_qwen_layers(config, len(spec.layers)), qkv_bias=True)


def read_qwen3(config: Config) -> StackSpec:
    spec = _read_shared(config, max_position_embeddings=32768, num_key_value_heads=32, head_dim=128)
    layers, bias = _read_qwen_layers(config, len(spec.layers)), config.flag("attention_bias", False)
    return dataclasses.replace(spec, layers=layers, qkv_bias=bias, out_bias=bias, head_norm=True)


def _read_shared(config: Config, **defaults: int) -> StackSpec:
    config = config.with_defaults(**defaults)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_size = config.size("head_dim", width // heads)
    rope = read_rope(config, head_size, config.size("max_position_embeddings"))
    return StackSpec(
        context=rope.context,
        width=width,
        layers=(LayerSpec(),) * config.size("num_hidden_layers"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_size=head_size,
        mlp_width=config.size("intermediate_size"),
        activation=config.activation("hidden_act", "silu"),
        gated=True,
        centered_norm=False,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        positions=rope,
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
        dropout=Dropout(attention_weights=config.rate("attention_dropout", 0)),
    )


def _read_window(config: Config) -> int | None:
    """Null means no window, but an absent setting means 4,096."""
    return None if config.values.get("sliding_window", 4096) is None else config.size("sliding_window", 4096)


def _read_qwen_layers(config: Config, count: int) -> tuple[LayerSpec, ...]:
    window = _read_window(config) if config.flag("use_sliding_window", False) else None
    first_windowed = config.integer("max_window_layers", 28)
    kinds = config.items("layer_types")
    if not kinds:
        return tuple(LayerSpec(window if layer >= first_windowed else None) for layer in range(count))
    if len(kinds) != count or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise config.unsupported("layer_types")
    return tuple(LayerSpec(window if kind == "sliding_attention" else None) for kind in kinds)


def weight_table(model: Spec) -> Iterator[Weight]:
    spec = model.body
    q_end = spec.heads * spec.head_size
    k_end = q_end + spec.kv_heads * spec.head_size
    projections = [
        ("qkv", "self_attn.q_proj", slice(q_end), spec.qkv_bias),
        ("qkv", "self_attn.k_proj", slice(q_end, k_end), spec.qkv_bias),
        ("qkv", "self_attn.v_proj", slice(k_end, None), spec.qkv_bias),
        ("out", "self_attn.o_proj", slice(None), spec.out_bias),
        ("up", "mlp.gate_proj", slice(spec.mlp_width), spec.mlp_bias),
        ("up", "mlp.up_proj", slice(spec.mlp_width, None), spec.mlp_bias),
        ("down", "mlp.down_proj", slice(None), spec.mlp_bias),
    ]
    gains = {"attention_norm.weight": "input_layernorm", "mlp_norm.weight": "post_attention_layernorm"}
    if spec.head_norm:
        gains |= {"query_gain": "self_attn.q_norm", "key_gain": "self_attn.k_norm"}

    if model.head and model.head.labels:
        yield from module("head", "score", model.head.bias)
    yield Weight("body.norm.weight", "norm.weight")
    for layer in range(len(spec.layers)):
        for ours, theirs in gains.items():
            yield Weight(f"body.blocks.{layer}.{ours}", f"layers.{layer}.{theirs}.weight")
        for ours, theirs, rows, has_bias in projections:
            yield from module(f"body.blocks.{layer}.{ours}", f"layers.{layer}.{theirs}", has_bias, rows)


def _family(name: str, read_body: Callable[[Config], StackSpec]) -> Family:
    def read_spec(config: Config, task: Task | None) -> Spec:
        head = read_decoder_head(config, task, tied=False)
        # Activations come close to fp16's limit, or pass it.
        return Spec(vocabulary=config.size("vocab_size"), body=read_body(config), head=head, half_dtype=torch.bfloat16)

    return Family(
        read_spec=read_spec,
        weight_table=weight_table,
        tasks=decoder_tasks(name, f"{name}ForCausalLM"),
        prefix="model.",
        token_tables=("embed_tokens.weight",),
        strays=r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",
    )


LLAMA = _family("Llama", read_llama)
MISTRAL = _family("Mistral", read_mistral)
QWEN2 = _family("Qwen2", read_qwen2)
QWEN3 = _family("Qwen3", read_qwen3)
