"""Stock modules after `accelerate`, beside themselves in eager mode and compiled. Host time counts."""

import copy
from collections.abc import Callable, Mapping

import pytest
import torch
from torch import Tensor, nn

from bench.harness import DEVICE, ON_GPU, eager, limit, race
from bench.passes import HALF, compiled
from bench.report import OURS
from stretto.nn import accelerate

pytestmark = pytest.mark.gpu

BATCH, SHORTEST, LONGEST, WIDTH, HEADS, HIDDEN, LAYERS = 64, 32, 512, 768, 12, 3072, 6
MAX_ERROR = 0.05  # of a result's norm; both sides round to bf16 at every product of every layer


def padded_batch():
    lengths = torch.randint(SHORTEST, LONGEST + 1, (BATCH, 1), device=DEVICE)
    return torch.randn(BATCH, LONGEST, WIDTH, device=DEVICE), torch.arange(LONGEST, device=DEVICE) >= lengths


def race_modules(benchmark, stock: nn.Module, calls: Mapping[str, Callable], x: Tensor, padding: Tensor, **figures):
    """`calls` run a module on x, as ours and as "eager". Only the positions that are not padding count."""
    ours, incoming = accelerate(copy.deepcopy(stock), quiet=True), torch.randn_like(x) * ~padding[..., None]
    contenders = {
        OURS: (ours, calls[OURS]),
        "eager": (stock, calls["eager"]),
        "compiled": (stock, compiled(calls["eager"])),
    }

    def step(module, call):
        with torch.autocast(DEVICE.type, HALF, enabled=ON_GPU):
            y = call(module, x)
        return y, torch.autograd.grad(y, [x, *module.parameters()], incoming.to(y.dtype))

    def results(module, call):
        y, gradients = step(module.eval(), call)  # no two of them draw the same dropout
        module.train()
        return y.detach()[~padding], *gradients

    x.requires_grad_()
    expected = results(*contenders["eager"])
    for name, contender in contenders.items():
        for got, wanted in zip(results(*contender), expected, strict=True):
            assert (got.float() - wanted).norm() <= MAX_ERROR * wanted.float().norm(), name
    trials = {name: eager(lambda contender=contender: step(*contender), 5) for name, contender in contenders.items()}
    race(benchmark, trials, **figures)


@pytest.mark.quick
@pytest.mark.parametrize("skip_padding", [False, True], ids=["same-numbers", "skip-padding"])
def test_encoder_with_backward(skip_padding, benchmark):
    """The limit counts the matrix products alone."""
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0.1, "gelu", batch_first=True, device=DEVICE)
    x, padding = padded_batch()
    calls = {
        OURS: lambda module, x: module(x, src_key_padding_mask=padding, skip_padding=skip_padding),
        "eager": lambda module, x: module(x, src_key_padding_mask=padding),
    }
    lengths = (~padding).sum(1)
    rows = lengths if skip_padding else torch.full_like(lengths, LONGEST)
    flops = 6 * LAYERS * WIDTH * int((rows * (4 * WIDTH + 2 * HIDDEN + 2 * lengths)).sum())
    race_modules(
        benchmark, nn.TransformerEncoder(layer, LAYERS), calls, x, padding,
        least_seconds=limit(HALF, flops=flops), target="22 ms; 2x eager",
    )  # fmt: skip


@pytest.mark.parametrize("need_weights", [False, True], ids=["no-weights", "weights"])
def test_multihead_attention_with_backward(need_weights, benchmark):
    x, padding = padded_batch()
    calls = dict.fromkeys((OURS, "eager"), lambda module, x: module(x, x, x, padding, need_weights)[0])
    stock = nn.MultiheadAttention(WIDTH, HEADS, 0.1, batch_first=True, device=DEVICE)
    race_modules(benchmark, stock, calls, x, padding)
