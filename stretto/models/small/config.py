"""The architecture of a small model, which is also what its config.json holds."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from stretto.errors import CheckpointError

MODEL_TYPE = "stretto-small"
FORMAT_VERSION = 1  # a new setting needs no new version, as long as its default keeps what older files meant

EncoderName = Literal["lstm", "gru", "rnn", "tcn", "conv_pool", "conv_pool_2d", "autoencoder"]
HeadName = Literal["sequence", "element", "ctc", "next"]
Problem = Literal["single_label", "multi_label", "regression"]

_CHOICES = {"encoder": get_args(EncoderName), "head": get_args(HeadName), "problem": get_args(Problem)}
_LEAST = {"outputs": 1, "width": 1, "layers": 1, "kernel_size": 1, "code_size": 1}


@dataclass(frozen=True, kw_only=True)
class Config:
    encoder: EncoderName
    head: HeadName = "sequence"
    problem: Problem = "single_label"
    vocabulary: int = 0  # the inputs are token ids,
    features: int = 0  # or else this many real values an element, or channels an image
    outputs: int  # classes or values. CTC's class 0 is its blank
    width: int = 128
    layers: int = 1
    embedding_width: int = 0  # 0 means `width`
    bidirectional: bool = False
    kernel_size: int = 3
    code_size: int = 2  # the auto-encoder's bottleneck
    dropout: float = 0.0  # between layers, and before the head
    input_dropout: float = 0.0  # of the features or the embeddings
    memory_span: int = 0  # if given, an LSTM's or GRU's gates start with memories of up to this many steps

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check_setting(field.name, field.type, getattr(self, field.name))
        if bool(self.vocabulary) == bool(self.features):
            raise ValueError("Give either vocabulary, for tokens, or features, for real values")
        if self.vocabulary and not self.reads_sequences:
            raise ValueError(f"The {self.encoder} encoder reads features, not a vocabulary")
        if self.head != "sequence" and not (self.is_recurrent or self.encoder == "tcn"):
            raise ValueError(f"The {self.encoder} encoder gives one state an input, so its head must be 'sequence'")
        if self.bidirectional and not self.is_recurrent:
            raise ValueError(f"Only recurrent encoders can be bidirectional, and {self.encoder} is not one")
        if self.bidirectional and self.head == "next":
            raise ValueError("A bidirectional encoder has already read the next element, so it cannot predict it")
        if self.head == "ctc" and self.problem != "single_label":
            raise ValueError(f"A ctc head predicts classes, so its problem must be single_label, not {self.problem}")
        if self.problem == "single_label" and self.outputs < 2:
            raise ValueError("One output cannot choose a class. Set problem to regression or multi_label")
        if self.memory_span and (self.encoder not in ("lstm", "gru") or self.memory_span < 2):
            raise ValueError("memory_span is for an lstm or a gru, and must be at least 2")

    @property
    def is_recurrent(self) -> bool:
        return self.encoder in ("lstm", "gru", "rnn")

    @property
    def reads_sequences(self) -> bool:
        return self.encoder not in ("conv_pool_2d", "autoencoder")

    @property
    def input_width(self) -> int:
        """Of what the encoder reads."""
        return self.features or self.embedding_width or self.width

    @property
    def state_width(self) -> int:
        """Of what the head reads."""
        return self.width * (2 if self.bidirectional else 1)

    def to_json(self) -> dict[str, Any]:
        return {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        settings = dict(values)
        if (model_type := settings.pop("model_type", None)) != MODEL_TYPE:
            raise CheckpointError(f"config.json has the model_type {model_type!r}, not {MODEL_TYPE!r}")
        if (version := settings.pop("format_version", None)) != FORMAT_VERSION:
            raise CheckpointError(
                f"config.json has format_version {version!r}, but this release of Stretto reads only "
                f"version {FORMAT_VERSION}. A later release may read it"
            )
        if unknown := sorted(settings.keys() - {field.name for field in dataclasses.fields(cls)}):
            raise CheckpointError(f"config.json sets {unknown[0]}, which this release of Stretto does not know")
        try:
            return cls(**settings)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"In config.json: {error}") from None


def _check_setting(name: str, kind: object, value: Any) -> None:
    if kind is int:
        least = _LEAST.get(name, 0)
        valid, wanted = type(value) is int and value >= least, f"an integer of at least {least}"
    elif kind is float:
        valid, wanted = type(value) in (int, float) and 0 <= value < 1, "a probability below 1"
    elif kind is bool:
        valid, wanted = type(value) is bool, "true or false"
    else:
        valid, wanted = value in _CHOICES[name], f"one of {', '.join(_CHOICES[name])}"
    if not valid:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
