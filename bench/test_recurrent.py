"""Recurrent layers beside cuDNN, and cells beside torch's. fp32 runs under torch's default switches, on both sides."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from bench.harness import DEVICE, cases, graphed, sustained
from bench.passes import both_passes, race_passes, with_twin

pytestmark = pytest.mark.gpu

GRID = [
    (512, 1, 128),
    (512, 64, 128),
    (512, 16, 256),
    (512, 64, 512),
    (512, 16, 768),
    (512, 64, 1024),
    (128, 256, 1024),
]
CASES = {"x".join(map(str, shape)): (shape, {}) for shape in GRID} | {
    "two-layer-bidirectional": ((512, 32, 256), dict(num_layers=2, bidirectional=True)),
    "packed": ((512, 64, 512), dict(packed=True)),
}
OFF_THE_GRID = {
    "odd": ("LSTM", (301, 37, 650), {}),
    "short": ("LSTM", (16, 32, 256), {}),
    "wide": ("LSTM", (128, 32, 2048), {}),
    "projected": ("LSTM", (256, 32, 1024), dict(proj_size=256)),
    "rnn": ("RNN", (512, 64, 512), {}),
}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TIMERS = {"eager": sustained, "graph": functools.partial(graphed, repeats=3)}

timers = pytest.mark.parametrize("timer", TIMERS)
dtypes = pytest.mark.parametrize("dtype", DTYPES)


def race_module(benchmark, stock, inputs, rows, timer, backward):
    flops = (6 if backward else 2) * rows * sum(weight.numel() for weight in stock.parameters())
    race_passes(benchmark, with_twin(stock), inputs, backward, timer=timer, flops=flops)


def race_layers(benchmark, name, shape, options, dtype, timer, backward):
    (steps, batch, hidden), options = shape, dict(options)
    x, rows = torch.randn(shape, device=DEVICE, dtype=DTYPES[dtype]), steps * batch
    if options.pop("packed", False):
        x = pack_padded_sequence(x, torch.linspace(steps, max(steps // 16, 1), batch).long())
        rows = len(x.data)
    stock = getattr(nn, name)(hidden, hidden, device=DEVICE, dtype=DTYPES[dtype], **options)
    race_module(benchmark, stock, [x], rows, TIMERS[timer], backward)


@both_passes
@timers
@dtypes
@pytest.mark.parametrize("case", cases(CASES, quick=["512x64x512"]))
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_recurrent(name, case, dtype, timer, backward, benchmark):
    """Cases are steps x batch x hidden, with as many inputs as hidden units."""
    race_layers(benchmark, name, *CASES[case], dtype, timer, backward)


@both_passes
@pytest.mark.parametrize("case", OFF_THE_GRID)
def test_recurrent_off_the_grid(case, backward, benchmark):
    race_layers(benchmark, *OFF_THE_GRID[case], "fp16", "eager", backward)


@both_passes
@timers
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 128), (16, 512), (256, 1024)])
@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_cell(name, batch, hidden, dtype, timer, backward, benchmark):
    x, h, c = (torch.randn(batch, hidden, device=DEVICE, dtype=DTYPES[dtype]) for _ in range(3))
    stock = getattr(nn, name)(hidden, hidden, device=DEVICE, dtype=DTYPES[dtype])
    timing = functools.partial(graphed, repeats=100) if timer == "graph" else sustained
    race_module(benchmark, stock, [x, (h, c) if name == "LSTMCell" else h], batch, timing, backward)
