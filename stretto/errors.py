"""Stretto's own errors. Bad arguments raise the built-in ones, and a model that does not fit raises `MemoryError`."""

from collections.abc import Sequence
from typing import Any


class CheckpointError(ValueError):
    """A checkpoint cannot be found, read or understood."""


class GenerationError(RuntimeError):
    """A request failed while it ran. `results` holds the rest of its call's results, with None for each failure."""

    results: Sequence[Any] = ()
