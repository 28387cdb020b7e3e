"""Recurrent layers beside cuDNN, and cells beside torch's. fp32 runs under torch's default switches, on both sides."""

import functools
import statistics

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from bench.harness import DEVICE, eager, graphed, race
from bench.passes import MAX_ERROR
from bench.report import OURS
from stretto.nn import cells, recurrent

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
LAYERS = ["LSTM", "GRU"]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TIMERS = {"eager": functools.partial(eager, repeats=3), "graph": functools.partial(graphed, repeats=3)}
TARGETS = {"eager": "2.5x", "graph": "1.8x"}

passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "with-backward"])
timers = pytest.mark.parametrize("timer", TIMERS)
dtypes = pytest.mark.parametrize("dtype", DTYPES)

_seconds = {}  # of each case on the grid, for the means


def contest(name, module, peer, dtype, hidden, **options):
    stock = getattr(nn, name)(hidden, hidden, device=DEVICE, dtype=dtype, **options)
    ours = getattr(module, name)(hidden, hidden, device=DEVICE, dtype=dtype, **options)
    ours.load_state_dict(stock.state_dict())
    return {OURS: ours, peer: stock}


def checked_calls(layers, inputs, backward):
    """For each layer, a call that gives its outputs or else its gradients. They are first seen to agree."""

    def floats(tree):
        return [x for x in tree_leaves(tree) if x is not None and x.is_floating_point()]

    leaves = [x.requires_grad_(backward) for x in floats(inputs)]
    with torch.no_grad():
        incoming = [torch.randn_like(y) for y in floats(layers[OURS](*inputs))]

    def call(layer):
        differentiated = [*leaves, *layer.train(backward).requires_grad_(backward).parameters()]
        if backward:
            return lambda: torch.autograd.grad(floats(layer(*inputs)), differentiated, incoming)
        return lambda: layer(*inputs)

    calls = {name: call(layer) for name, layer in layers.items()}
    for ours, theirs in zip(*(floats(call()) for call in calls.values()), strict=True):
        assert (ours.float() - theirs).norm() <= MAX_ERROR * theirs.float().norm()
    return calls


def race_layers(benchmark, name, shape, dtype, timer, backward, target=None, packed=False, **options):
    steps, batch, hidden = shape
    x = torch.randn(shape, device=DEVICE, dtype=DTYPES[dtype])
    if packed:
        x = pack_padded_sequence(x, torch.linspace(steps, max(steps // 16, 1), batch).long())
    calls = checked_calls(contest(name, recurrent, "cuDNN", DTYPES[dtype], hidden, **options), (x,), backward)
    race(benchmark, {name: TIMERS[timer](call) for name, call in calls.items()}, target=target)


@passes
@timers
@dtypes
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.quick] if c == "512x64x512" else []) for c in CASES]
)
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent(name, case, dtype, timer, backward, benchmark):
    """Cases are steps x batch x hidden, with as many inputs as hidden units."""
    shape, options = CASES[case]
    race_layers(benchmark, name, shape, dtype, timer, backward, "at least 1x", **options)
    _seconds.setdefault((timer, backward), []).append(benchmark.extra_info["seconds"])


@passes
@timers
def test_recurrent_geometric_mean(timer, backward, benchmark):
    """Times nothing anew. The ratio of the mean times is the mean of the ratios."""
    cases = _seconds.get((timer, backward), [])
    if len(cases) < len(LAYERS) * len(CASES) * len(DTYPES):
        pytest.skip("needs the whole grid to have run")
    means = {name: statistics.geometric_mean(case[name] for case in cases) for name in (OURS, "cuDNN")}
    race(benchmark, {name: lambda mean=mean: mean for name, mean in means.items()}, target=TARGETS[timer])


@passes
@pytest.mark.parametrize("case", OFF_THE_GRID)
def test_recurrent_off_the_grid(case, backward, benchmark):
    name, shape, options = OFF_THE_GRID[case]
    race_layers(benchmark, name, shape, "fp16", "eager", backward, **options)


@passes
@timers
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 128), (16, 512), (256, 1024)])
@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
def test_cell(name, batch, hidden, dtype, timer, backward, benchmark):
    x, h, c = (torch.randn(batch, hidden, device=DEVICE, dtype=DTYPES[dtype]) for _ in range(3))
    inputs = (x, (h, c) if name == "LSTMCell" else h)
    calls = checked_calls(contest(name, cells, "torch", DTYPES[dtype], hidden), inputs, backward)
    race(benchmark, {name: TIMERS[timer](call, repeats=100) for name, call in calls.items()}, target="1x")
