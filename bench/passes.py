"""Races implementations of one differentiable function, forward or with backward, once their results agree."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench.harness import DEVICE, ON_GPU, Trial, eager, limit, race
from bench.report import OURS

HALF = torch.bfloat16 if ON_GPU else torch.float32
MAX_ERROR = 0.02  # of a result's norm; a few roundings to bf16
TWENTY_CALLS = functools.partial(eager, repeats=20)


def leaf(*shape: int, dtype: torch.dtype = HALF, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype).mul_(scale).requires_grad_()


def liger() -> Any:
    """Liger's functional interface, where it is installed."""
    installed = importlib.util.find_spec("liger_kernel")
    return importlib.import_module("liger_kernel.transformers.functional") if installed and ON_GPU else None


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def check_agreement(functions: Mapping[str, Callable[..., Any]], inputs: Sequence[Tensor], backward: bool) -> None:
    """Against "eager". Each gets its own copies, since Liger overwrites inputs and incoming gradients."""

    def results(function: Callable[..., Any]) -> list[Tensor]:
        copies = [x.detach().clone().requires_grad_(backward) for x in inputs]
        outputs = tree_leaves(function(*copies))
        torch.manual_seed(0)
        incoming = [torch.randn(y.shape, device=DEVICE).to(y) for y in outputs]
        return [y.detach() for y in outputs] + list(torch.autograd.grad(outputs, copies, incoming) if backward else ())

    expected = results(functions["eager"])
    for name, function in functions.items():
        for got, wanted in zip(results(function), expected, strict=True):
            assert (got.float() - wanted).norm() <= MAX_ERROR * wanted.float().norm(), name


def race_passes(
    benchmark: Any,
    functions: Mapping[str, Callable[..., Any]],
    inputs: Sequence[Tensor],
    backward: bool,
    *,
    timer: Callable[[Callable[[], object]], Trial] = TWENTY_CALLS,
    bytes_moved: float = 0,
    flops: float = 0,
    target: str | None = None,
) -> None:
    incoming = [torch.randn_like(y) for y in tree_leaves(functions[OURS](*inputs))]

    def trial(function: Callable[..., Any]) -> Trial:
        copies, gradients = [x.detach().clone().requires_grad_(backward) for x in inputs], [*map(torch.clone, incoming)]
        if not backward:
            return timer(lambda: function(*copies))
        return timer(lambda: torch.autograd.grad(function(*copies), copies, gradients))

    trials = {name: trial(function) for name, function in functions.items()}
    least = limit(HALF, bytes_moved, flops) if bytes_moved or flops else None
    race(benchmark, trials, least_seconds=least, target=target)
