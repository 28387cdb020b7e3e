"""BERT, and RoBERTa, which differs in its positions and in the names of its heads."""

import dataclasses
from collections.abc import Iterator

import torch

from stretto.models.config import Config
from stretto.models.families import encoders
from stretto.models.families.family import Family, blocks
from stretto.models.spec import Spec, Task
from stretto.models.weights import Weight

_BLOCK = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "out": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def read_bert(config: Config, task: Task | None, offset: int = 0, masked_activation: str | None = None) -> Spec:
    context, types = config.size("max_position_embeddings", 512) - offset, config.size("type_vocab_size", 2)
    body = encoders.read_bert_stack(config, context=context, position_offset=offset, token_types=types)
    dropout = config.rate("classifier_dropout", body.dropout.embeddings)
    head = encoders.read_head(config, task, masked_activation or body.activation, "tanh", dropout)
    return Spec(vocabulary=config.size("vocab_size"), body=body, head=head, half_dtype=torch.float16)


def read_roberta(config: Config, task: Task | None) -> Spec:
    """Positions count from the row after the padding token's."""
    return read_bert(config, task, offset=config.integer("pad_token_id", 1) + 1, masked_activation="gelu")


def _body_weights(spec: Spec) -> Iterator[Weight]:
    yield from encoders.embedding_weights(spec)
    yield from blocks("body", "encoder.layer.{}", len(spec.body.layers), _BLOCK, spec.body.width, bias=True)


def bert_weights(spec: Spec) -> Iterator[Weight]:
    yield from _body_weights(spec)
    if spec.task is Task.MASKED_TOKEN:
        names = ("transform.dense", "transform.LayerNorm", "decoder.bias", "bias")
        yield from encoders.masked_head_weights(*(f"cls.predictions.{name}" for name in names))
    else:
        yield from encoders.class_head_weights(spec, "pooler.dense")


def roberta_weights(spec: Spec) -> Iterator[Weight]:
    yield from _body_weights(spec)
    if spec.task is Task.MASKED_TOKEN:
        yield from encoders.masked_head_weights(
            "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder.bias", "lm_head.bias"
        )
    elif spec.task is Task.SEQUENCE_CLASS:
        yield from encoders.class_head_weights(spec, "classifier.dense", "classifier.out_proj")
    else:
        yield from encoders.class_head_weights(spec, "pooler.dense")


BERT = Family(
    read_spec=read_bert,
    weight_table=bert_weights,
    tasks=encoders.tasks("Bert") | {"BertForPreTraining": Task.MASKED_TOKEN},
    prefix="bert.",
    token_tables=("embeddings.word_embeddings.weight",),
    output_matrix="cls.predictions.decoder.weight",
    outside_body=r"(cls|lm_head|classifier)\..*",
    strays=r"embeddings\.(position|token_type)_ids|(pooler|cls|lm_head)\..*",  # and the heads of pre-training
)
ROBERTA = dataclasses.replace(
    BERT,
    read_spec=read_roberta,
    weight_table=roberta_weights,
    tasks=encoders.tasks("Roberta"),
    prefix="roberta.",
    output_matrix="lm_head.decoder.weight",
)
XLM_ROBERTA = dataclasses.replace(ROBERTA, tasks=encoders.tasks("XLMRoberta"))
