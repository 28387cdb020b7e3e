"""What the configs and heads of BERT and its descendants have in common."""

from collections.abc import Iterator
from typing import Any

from stretto.models.config import Config
from stretto.models.families.family import module, read_classes
from stretto.models.spec import Dropout, HeadSpec, LayerSpec, Spec, StackSpec, Task
from stretto.models.weights import Weight


def tasks(name: str, pooler: bool = True) -> dict[str, Task | None]:
    return {
        f"{name}Model": Task.POOLING if pooler else None,
        f"{name}ForMaskedLM": Task.MASKED_TOKEN,
        f"{name}ForSequenceClassification": Task.SEQUENCE_CLASS,
        f"{name}ForTokenClassification": Task.TOKEN_CLASS,
    }


def read_stack(config: Config, width: str, heads: str, layers: str, mlp_width: str, **rest: Any) -> StackSpec:
    """Post-norm, bidirectional and with biases, unless `rest` says otherwise. The other arguments name settings."""
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    usual: dict[str, Any] = {
        "causal": False,
        "post_norm": True,
        "centered_norm": True,
        "qkv_bias": True,
        "out_bias": True,
        "mlp_bias": True,
    }
    return StackSpec(
        width=config.size(width),
        layers=(LayerSpec(),) * config.size(layers),
        heads=config.size(heads),
        kv_heads=config.size(heads),
        head_size=config.quotient(width, heads),
        mlp_width=config.size(mlp_width),
        **usual | rest,
    )


def read_bert_stack(config: Config, activation: str = "gelu", usual_dropout: float = 0.1, **rest: Any) -> StackSpec:
    names = ("hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size")
    activation, eps = config.activation("hidden_act", activation), config.number("layer_norm_eps", 1e-12)
    hidden, attention = (config.rate(f"{name}_dropout_prob", usual_dropout) for name in ("hidden", "attention_probs"))
    dropout = Dropout(hidden, attention, hidden, mlp_output=hidden)
    return read_stack(config, *names, activation=activation, norm_eps=eps, dropout=dropout, **rest)


def read_head(
    config: Config, task: Task | None, masked_activation: str | None, first_row_activation: str | None, dropout: float
) -> HeadSpec | None:
    if task is None:
        return None
    if task is Task.POOLING:
        return HeadSpec(task=task, dense_activation="tanh")
    if task is Task.MASKED_TOKEN:
        tied = config.flag("tie_word_embeddings", True)
        return HeadSpec(task=task, dense_activation=masked_activation, dense_norm=True, tied=tied, bias=True)
    activation = first_row_activation if task is Task.SEQUENCE_CLASS else None
    return read_classes(config, task, dense_activation=activation, bias=True, dropout=dropout)


def embedding_weights(spec: Spec) -> Iterator[Weight]:
    yield Weight("body.embeddings.position_table", "embeddings.position_embeddings.weight")
    yield from module("body.embeddings.norm", "embeddings.LayerNorm")
    if spec.body.token_types:
        yield Weight("body.embeddings.type_table", "embeddings.token_type_embeddings.weight")


def masked_head_weights(dense: str, norm: str, *bias: str) -> Iterator[Weight]:
    yield from module("head.dense", dense)
    yield from module("head.norm", norm)
    yield Weight("head.bias", bias[0], aliases=bias[1:])


def class_head_weights(spec: Spec, dense: str, classifier: str = "classifier") -> Iterator[Weight]:
    if spec.head and spec.head.dense_activation:
        yield from module("head.dense", dense)
    if spec.head and spec.head.labels:
        yield from module("head", classifier)
