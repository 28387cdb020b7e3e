"""Stretto's own errors. Bad arguments raise the built-in ones, and a model that does not fit raises `MemoryError`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read or understood."""


class InputError(ValueError):
    """One input of a call cannot be used."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem

    def __str__(self) -> str:
        return f"Input {self.index} {self.problem}"

    @classmethod
    @contextlib.contextmanager
    def naming(cls, index: int) -> Iterator[None]:
        """Put an input's index before the message of a ValueError."""
        try:
            yield
        except ValueError as error:
            raise cls(index, str(error)) from None


class GenerationError(RuntimeError):
    """A request failed while it ran. `results` holds the rest of its call's results, with None for each failure."""

    results: Sequence[Any] = ()


def not_finite(position: int, dtype: object) -> str:
    cause = "the weights hold NaN, an activation overflowed, or the options ban every token"
    return f"The logits are not finite at position {position} in {dtype}: {cause}"
