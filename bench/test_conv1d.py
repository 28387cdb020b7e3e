"""Conv1d, forward and with backward, beside eager cuDNN and torch.compile."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from bench.harness import DEVICE, eager, limit, race
from bench.report import OURS
from stretto.kernels.activation.reference import ACTIVATIONS
from stretto.kernels.backend import Path, record_paths
from stretto.nn.convolution import conv1d

pytestmark = pytest.mark.gpu


class Case(NamedTuple):
    shape: tuple[int, int, int]
    taps: int
    depthwise: bool
    activation: str | None = None  # with one the convolution is causal, and without one it is padded evenly
    stride: int = 1
    dilation: int = 1
    channels_last: bool = False
    keep_layout: bool = True
    dtype: torch.dtype = torch.bfloat16
    targets: tuple[str | None, str | None] = (None, None)  # forward, and with backward


SHORT = Case((8, 2048, 4096), 4, True, "silu")
LONG = Case((32, 512, 1024), 31, True, "silu")
DENSE = Case((32, 256, 2048), 3, False, "relu", dilation=8)
HEADLINE = {
    "short": SHORT._replace(targets=("7x", "5x")),
    "long": LONG._replace(targets=("3.5x", "3x")),
    "dense": DENSE._replace(targets=("2.4x", "2.2x")),
    "short-plain": SHORT._replace(taps=3, activation=None, targets=("3x", "3x")),
    "long-plain": LONG._replace(activation=None, targets=("3x", "3x")),
    "dense-plain": DENSE._replace(activation=None, dilation=1, targets=("1x", "1x")),
}
CASES = dict(HEADLINE)
for name, case in dict(short=SHORT, long=LONG, dense=DENSE).items():
    CASES[f"{name}-channels-last"] = case._replace(channels_last=True)
    CASES[f"{name}-channels-last-to-contiguous"] = case._replace(channels_last=True, keep_layout=False)
    CASES[f"{name}-odd-length"] = case._replace(shape=(*case.shape[:2], case.shape[2] - 1))
    CASES[f"{name}-dilation-3"] = case._replace(dilation=3)
    CASES[f"{name}-stride-2"] = case._replace(stride=2)
    CASES[f"{name}-fp32"] = case._replace(dtype=torch.float32)


def tensors(case):
    batch, channels, length = case.shape
    ins = 1 if case.depthwise else channels
    x = torch.randn(batch, length, channels).mT if case.channels_last else torch.randn(case.shape)
    weight = torch.randn(channels, ins, case.taps) * (ins * case.taps) ** -0.5
    return [tensor.to(DEVICE, case.dtype) for tensor in (x, weight, torch.randn(channels))]


def functions(case):
    """Ours, and the same in stock torch."""
    groups, reach = case.shape[1] if case.depthwise else 1, (case.taps - 1) * case.dilation
    options = dict(stride=case.stride, dilation=case.dilation, groups=groups)

    def ours(x, weight, bias):
        if case.activation is None:
            return conv1d(x, weight, bias, padding=reach // 2, **options)
        return conv1d(x, weight, bias, causal=True, activation=case.activation, keep_layout=case.keep_layout, **options)

    def stock(x, weight, bias):
        if case.activation is None:
            return F.conv1d(x, weight, bias, padding=reach // 2, **options)
        return ACTIVATIONS[case.activation](F.conv1d(F.pad(x, (reach, 0)), weight, bias, **options))

    return ours, stock


def call(function, inputs, backward):
    """A call that returns the output and, with `backward`, every gradient. Each gets them in its own layout."""
    inputs = [x.detach().requires_grad_(backward) for x in inputs]
    if not backward:
        return lambda: [function(*inputs)]
    y = function(*inputs)
    incoming = torch.empty_like(y).copy_(torch.arange(y.numel(), device=y.device).view(y.shape) * 37 % 13 / 4 - 1.25)

    def both():
        y = function(*inputs)
        return [y, *torch.autograd.grad(y, inputs, incoming)]

    return both


def check(case, results, exact):
    """A ReLU whose input rounds to the other side of zero moves the gradients far, in torch too."""
    tolerance = 0.1 if case.activation == "relu" and len(results) > 1 else 0.01
    for result, expected in zip(results, exact, strict=True):
        assert (result - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] if name in HEADLINE else []) for name in CASES]
)
def test_conv1d(benchmark, request, name, backward):
    case = CASES[name]
    inputs, (ours, stock) = tensors(case), functions(case)
    contenders = {OURS: ours, "eager": stock}
    if "quick" not in request.config.option.markexpr:
        torch.compiler.reset()
        contenders["torch.compile"] = torch.compile(stock, fullgraph=True, dynamic=False)
    calls = {label: call(function, inputs, backward) for label, function in contenders.items()}
    exact = call(stock, [x.float() for x in inputs], backward)()
    with record_paths() as paths:
        for run in calls.values():
            check(case, run(), exact)
    assert paths == [("conv1d", Path.TRITON)]

    x, weight, outputs = *inputs[:2], exact[0].numel()
    moved = (3 * x.numel() + 2 * outputs if backward else x.numel() + outputs) * x.itemsize
    flops = 0 if case.depthwise else (6 if backward else 2) * outputs * weight[0].numel()
    trials = {label: eager(run, 20) for label, run in calls.items()}
    # torch's default allows TF32 in convolutions but not in the matmul that measures the device's limit.
    least = None if flops and case.dtype == torch.float32 else limit(case.dtype, moved, flops)
    race(benchmark, trials, least_seconds=least, target=case.targets[backward])
