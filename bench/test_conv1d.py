"""Conv1d, forward and with backward, beside eager cuDNN and torch.compile."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from bench.harness import DEVICE, cases
from bench.passes import MAX_ERROR, both_passes, in_torch, race_passes
from bench.report import OURS
from stretto.kernels.activation.reference import ACTIVATIONS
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


SHORT = Case((8, 2048, 4096), 4, True, "silu")
LONG = Case((32, 512, 1024), 31, True, "silu")
DENSE = Case((32, 256, 2048), 3, False, "relu", dilation=8)
HEADLINE = {
    "short": SHORT,
    "long": LONG,
    "dense": DENSE,
    "short-plain": SHORT._replace(taps=3, activation=None),
    "long-plain": LONG._replace(activation=None),
    "dense-plain": DENSE._replace(activation=None, dilation=1),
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


def contenders(case):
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

    return {OURS: ours} | in_torch(stock)


@both_passes
@pytest.mark.parametrize("name", cases(CASES, quick=HEADLINE))
def test_conv1d(name, backward, benchmark):
    case = CASES[name]
    x, weight, _ = inputs = tensors(case)
    flops = 0 if case.depthwise else (6 if backward else 2) * x.numel() // case.stride * weight[0].numel()
    # A ReLU whose input rounds to the other side of zero moves the gradients far, in torch too.
    max_error = 0.1 if case.activation == "relu" and backward else MAX_ERROR
    race_passes(benchmark, contenders(case), inputs, backward, flops=flops, max_error=max_error)
