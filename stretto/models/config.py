"""Typed access to a checkpoint's config.json, with errors that name the setting."""

from collections.abc import Mapping
from typing import Any

from stretto.errors import CheckpointError

_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Config:
    """A setting that is null counts as absent. One that is absent and has no default is an error."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def with_defaults(self, **defaults: object) -> "Config":
        return Config({**defaults, **self.values})

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def size(self, name: str, default: int | None = None) -> int:
        return self._read(name, default, (int,), "a positive integer", positive=True)

    def quotient(self, whole: str, part: str) -> int:
        if self.size(whole) % self.size(part):
            raise CheckpointError(
                f"In config.json, {whole} ({self.size(whole)}) must be a multiple of {part} ({self.size(part)})"
            )
        return self.size(whole) // self.size(part)

    def number(self, name: str, default: float | None = None) -> float:
        return self._read(name, default, (int, float), "a positive number", positive=True)

    def rate(self, name: str, default: float) -> float:
        if not 0 <= (rate := self._read(name, default, (int, float), "a number")) < 1:
            raise CheckpointError(f"In config.json, {name} must be at least 0 and below 1, not {rate!r}")
        return float(rate)

    def integer(self, name: str, default: int | None = None) -> int:
        return self._read(name, default, (int,), "an integer")

    def flag(self, name: str, default: bool) -> bool:
        return self._read(name, default, (bool,), "true or false")

    def text(self, name: str, default: str | None = None) -> str:
        return self._read(name, default, (str,), "a string")

    def items(self, name: str) -> list[Any]:
        return self._read(name, [], (list,), "a list")

    def section(self, name: str) -> "Config":
        return Config(self._read(name, {}, (dict,), "an object"))

    def activation(self, name: str, default: str) -> str:
        if (value := self.text(name, default)) not in _ACTIVATIONS:
            raise self.unsupported(name)
        return _ACTIVATIONS[value]

    def require(self, name: str, neutral: object) -> None:
        """Refuse a setting that would change the model, and that Stretto does not implement."""
        if self.has(name) and self.values[name] != neutral:
            raise self.unsupported(name)

    def unsupported(self, name: str) -> CheckpointError:
        return CheckpointError(f"config.json sets {name} to {self.values[name]!r}, which Stretto does not implement")

    def _read(self, name: str, default: object, types: tuple[type, ...], wanted: str, positive: bool = False) -> Any:
        value: Any = self.values[name] if self.has(name) else default
        if value is None:
            raise CheckpointError(f"config.json lacks the setting {name}")
        if type(value) not in types or (positive and not value > 0):
            raise CheckpointError(f"In config.json, {name} must be {wanted}, not {value!r}")
        return value
