"""GPT-2: learned positions, LayerNorm, and matrices stored as [inputs, outputs]."""

from collections.abc import Iterator

import torch

from stretto.errors import CheckpointError
from stretto.models.config import Config
from stretto.models.families.family import Family
from stretto.models.spec import LayerSpec, Spec
from stretto.models.weights import Weight

_NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_PROJECTIONS = {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}


def read_spec(config: Config) -> Spec:
    config.require("add_cross_attention", False)
    width, heads = config.size("n_embd", 768), config.size("n_head", 12)
    if width % heads:
        raise CheckpointError(f"In config.json, n_embd ({width}) must be a multiple of n_head ({heads})")
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    depths = range(1, config.size("n_layer", 12) + 1)
    return Spec(
        vocabulary=config.size("vocab_size", 50257),
        context=config.size("n_positions", 1024),
        width=width,
        layers=tuple(LayerSpec(attention_scale=scale / depth if by_depth else scale) for depth in depths),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        mlp_width=config.size("n_inner", 4 * width),
        activation=config.activation("activation_function", "gelu_new"),
        gated=False,
        centered_norm=True,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        rope=None,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied_head=config.flag("tie_word_embeddings", True),
        half_dtype=torch.float16,  # its activations stay small, and bf16 changes about one greedy token in 15
    )


def weight_table(spec: Spec) -> Iterator[Weight]:
    yield Weight("position_table", "wpe.weight")
    for kind in ("weight", "bias"):
        yield Weight(f"final_norm.{kind}", f"ln_f.{kind}")
        for layer in range(len(spec.layers)):
            for ours, theirs in (_NORMS | _PROJECTIONS).items():
                transposed = kind == "weight" and ours in _PROJECTIONS
                yield Weight(f"blocks.{layer}.{ours}.{kind}", f"h.{layer}.{theirs}.{kind}", transposed=transposed)


GPT2 = Family(
    read_spec=read_spec,
    weight_table=weight_table,
    embedding="wte.weight",
    prefix="transformer.",
    strays=r"h\.\d+\.attn\.(masked_)?bias",  # causal masks
    body_class="GPT2Model",
    generating_class="GPT2LMHeadModel",
)
