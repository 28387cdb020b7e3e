"""DistilBERT: BERT under other names, with no token types or pooler, and a ReLU in its classifier."""

from collections.abc import Iterator

import torch

from stretto.models.config import Config
from stretto.models.families import encoders
from stretto.models.families.family import Family, blocks
from stretto.models.spec import Dropout, Spec, Task
from stretto.models.weights import Weight

_BLOCK = {
    "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "out": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}


def read_spec(config: Config, task: Task | None) -> Spec:
    activation, context = config.activation("activation", "gelu"), config.size("max_position_embeddings", 512)
    rate, names = config.rate("dropout", 0.1), ("dim", "n_heads", "n_layers", "hidden_dim")
    dropout = Dropout(rate, config.rate("attention_dropout", 0.1), mlp_output=rate)
    body = encoders.read_stack(config, *names, activation=activation, context=context, norm_eps=1e-12, dropout=dropout)
    head_rate = config.rate("seq_classif_dropout", 0.2) if task is Task.SEQUENCE_CLASS else rate
    head = encoders.read_head(config, task, activation, "relu", head_rate)
    return Spec(vocabulary=config.size("vocab_size"), body=body, head=head, half_dtype=torch.float16)


def weight_table(spec: Spec) -> Iterator[Weight]:
    yield from encoders.embedding_weights(spec)
    yield from blocks("body", "transformer.layer.{}", len(spec.body.layers), _BLOCK, spec.body.width, bias=True)
    if spec.task is Task.MASKED_TOKEN:
        yield from encoders.masked_head_weights("vocab_transform", "vocab_layer_norm", "vocab_projector.bias")
    else:
        yield from encoders.class_head_weights(spec, "pre_classifier")


DISTILBERT = Family(
    read_spec=read_spec,
    weight_table=weight_table,
    tasks=encoders.tasks("DistilBert", pooler=False),
    prefix="distilbert.",
    token_tables=("embeddings.word_embeddings.weight",),
    output_matrix="vocab_projector.weight",
    outside_body=r"(vocab_\w+|pre_classifier|classifier)\..*",
    strays=r"embeddings\.position_ids|vocab_.*",
)
