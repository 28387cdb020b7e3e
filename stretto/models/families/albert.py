"""ALBERT: BERT with narrow embeddings, and with groups of layers that share their weights."""

from collections.abc import Iterator

import torch

from stretto.models.config import Config
from stretto.models.families import encoders
from stretto.models.families.family import Family, blocks, module
from stretto.models.spec import Spec, Task
from stretto.models.weights import Weight

_BLOCK = {
    "qkv": ("attention.query", "attention.key", "attention.value"),
    "out": "attention.dense",
    "attention_norm": "attention.LayerNorm",
    "up": "ffn",
    "down": "ffn_output",
    "mlp_norm": "full_layer_layer_norm",
}


def read_spec(config: Config, task: Task | None) -> Spec:
    config.require("inner_group_num", 1)
    config = config.with_defaults(num_hidden_groups=1)
    body = encoders.read_bert_stack(
        config,
        "gelu_new",
        usual_dropout=0,
        context=config.size("max_position_embeddings", 512),
        token_types=config.size("type_vocab_size", 2),
        embedding_width=config.size("embedding_size", 128),
        repeats=config.quotient("num_hidden_layers", "num_hidden_groups"),
    )
    head = encoders.read_head(config, task, body.activation, "tanh", config.rate("classifier_dropout_prob", 0.1))
    return Spec(vocabulary=config.size("vocab_size"), body=body, head=head, half_dtype=torch.float16)


def weight_table(spec: Spec) -> Iterator[Weight]:
    groups = len(spec.body.layers) // spec.body.repeats
    yield from encoders.embedding_weights(spec)
    yield from module("body.embeddings.projection", "encoder.embedding_hidden_mapping_in")
    yield from blocks(
        "body", "encoder.albert_layer_groups.{}.albert_layers.0", groups, _BLOCK, spec.body.width, bias=True
    )
    if spec.task is Task.MASKED_TOKEN:
        yield from encoders.masked_head_weights(
            *(f"predictions.{name}" for name in ("dense", "LayerNorm", "decoder.bias", "bias"))
        )
    else:
        yield from encoders.class_head_weights(spec, "pooler")


ALBERT = Family(
    read_spec=read_spec,
    weight_table=weight_table,
    tasks=encoders.tasks("Albert") | {"AlbertForPreTraining": Task.MASKED_TOKEN},
    prefix="albert.",
    token_tables=("embeddings.word_embeddings.weight",),
    output_matrix="predictions.decoder.weight",
    outside_body=r"(predictions|classifier)\..*",
    strays=r"embeddings\.(position|token_type)_ids|(pooler|predictions|sop_classifier)\..*",
)
