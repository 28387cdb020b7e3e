"""ViT: a pre-norm encoder of image patches."""

from collections.abc import Iterator

import torch

from stretto.models.config import Config
from stretto.models.families import encoders
from stretto.models.families.family import Family, blocks, module
from stretto.models.spec import Patches, Spec, Task
from stretto.models.weights import Weight

_QKV = {"qkv": ("attention.attention.query", "attention.attention.key", "attention.attention.value")}
_BLOCK = {
    "out": "attention.output.dense",
    "attention_norm": "layernorm_before",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "layernorm_after",
}


def read_spec(config: Config, task: Task | None) -> Spec:
    config.require("pooler_act", "tanh")
    patches = Patches(config.size("image_size", 224), config.size("patch_size", 16), config.size("num_channels", 3))
    context = 1 + (patches.image_size // patches.patch_size) ** 2
    body = encoders.read_bert_stack(
        config,
        usual_dropout=0,
        context=context,
        patches=patches,
        post_norm=False,
        qkv_bias=config.flag("qkv_bias", True),
    )
    return Spec(vocabulary=0, body=body, head=encoders.read_head(config, task, None, None, 0), half_dtype=torch.float16)


def weight_table(spec: Spec) -> Iterator[Weight]:
    body = spec.body
    yield Weight("body.embeddings.class_token", "embeddings.cls_token")
    yield Weight("body.embeddings.position_table", "embeddings.position_embeddings")
    yield from module("body.embeddings", "embeddings.patch_embeddings.projection")
    yield from blocks("body", "encoder.layer.{}", len(body.layers), _QKV, body.width, body.qkv_bias)
    yield from blocks("body", "encoder.layer.{}", len(body.layers), _BLOCK, body.width, bias=True)
    yield from module("body.norm", "layernorm")
    yield from encoders.class_head_weights(spec, "pooler.dense")


VIT = Family(
    read_spec=read_spec,
    weight_table=weight_table,
    tasks={"ViTModel": Task.POOLING, "ViTForImageClassification": Task.SEQUENCE_CLASS},
    prefix="vit.",
    strays=r"pooler\..*",
)
