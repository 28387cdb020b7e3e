"""Measures plans on this card and writes its table. Each public module here tunes the op that it is named after.

Such a module has `CASES`, a list of `Case`, and `CANDIDATES`, which maps each plan function to a function of the
rule's plan and of the plan function's arguments, by keyword, that gives the plans to try.
It may have `measure`, which gives further questions and their answers, for what is not chosen among candidates.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from bench.harness import DEVICE, ON_GPU

HALF = torch.bfloat16 if ON_GPU else torch.float16  # plans depend only on its size, and the interpreter has no bf16


class Case(NamedTuple):
    """One call of a public op. Cases that ask for the same plan are tuned together, and must all gain or tie."""

    name: str
    inputs: Callable[[], Sequence[Any]]  # the first is a tensor, of the dtype under test
    call: Callable[..., Any]
    backward: bool = False  # whether the gradients of the inputs of that dtype are computed too


def random(*shape: int, dtype: torch.dtype = HALF, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype).mul_(scale)


def vary(plan: Any, **choices: Iterable[Any]) -> list[Any]:
    """The plan with every combination of these values of its fields."""
    replace = type(plan)._replace if isinstance(plan, tuple) else dataclasses.replace
    return [replace(plan, **dict(zip(choices, each, strict=True))) for each in itertools.product(*choices.values())]


def around(value: int, least: int = 1, most: int = 1 << 30) -> list[int]:
    """A value, its half and its double, of which the last two only within bounds."""
    return [each for each in (value // 2, value, value * 2) if least <= each <= most or each == value]
