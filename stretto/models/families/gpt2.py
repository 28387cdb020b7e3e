"""GPT-2: learned positions, LayerNorm, and matrices stored as [inputs, outputs]."""

from collections.abc import Iterator

import torch

from stretto.models.config import Config
from stretto.models.families.family import Family, blocks, decoder_tasks, module, read_decoder_head
from stretto.models.spec import Dropout, LayerSpec, Spec, StackSpec, Task
from stretto.models.weights import Weight

_NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_PROJECTIONS = {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}


def read_spec(config: Config, task: Task | None) -> Spec:
    config.require("add_cross_attention", False)
    config = config.with_defaults(n_embd=768, n_head=12)
    width, heads, head_size = config.size("n_embd"), config.size("n_head"), config.quotient("n_embd", "n_head")
    scale = head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    depths = range(1, config.size("n_layer", 12) + 1)
    residual = config.rate("resid_pdrop", 0.1)
    body = StackSpec(
        context=config.size("n_positions", 1024),
        width=width,
        layers=tuple(LayerSpec(attention_scale=scale / depth if by_depth else scale) for depth in depths),
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        mlp_width=config.size("n_inner", 4 * width),
        activation=config.activation("activation_function", "gelu_new"),
        centered_norm=True,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        dropout=Dropout(config.rate("embd_pdrop", 0.1), config.rate("attn_pdrop", 0.1), residual, mlp_output=residual),
    )
    head = read_decoder_head(config, task, tied=True)
    # Its activations stay small, and bf16 changes more of its greedy tokens than fp16 does.
    return Spec(vocabulary=config.size("vocab_size", 50257), body=body, head=head, half_dtype=torch.float16)


def weight_table(spec: Spec) -> Iterator[Weight]:
    layers = len(spec.body.layers)
    yield Weight("body.embeddings.position_table", "wpe.weight")
    yield from module("body.norm", "ln_f")
    yield from blocks("body", "h.{}", layers, _NORMS, spec.body.width, bias=True)
    for weight in blocks("body", "h.{}", layers, _PROJECTIONS, spec.body.width, bias=True):
        yield weight._replace(transposed=weight.ours.endswith("weight"))
    if spec.head and spec.head.labels:
        yield from module("head", "classifier" if spec.task is Task.TOKEN_CLASS else "score", spec.head.bias)


GPT2 = Family(
    read_spec=read_spec,
    weight_table=weight_table,
    tasks=decoder_tasks("GPT2", "GPT2LMHeadModel"),
    prefix="transformer.",
    token_tables=("wte.weight",),
    strays=r"h\.\d+\.attn\.(masked_)?bias",  # causal masks
)
