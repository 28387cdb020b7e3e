"""The fused ops and the losses, beside the same work in eager torch, under torch.compile and in Liger."""

import functools

import pytest
import torch
import torch.nn.functional as F

from bench.harness import DEVICE
from bench.passes import HALF, both_passes, in_torch, leaf, liger, race_passes
from bench.report import OURS
from stretto.kernels.activation import activate
from stretto.kernels.norm import Norm, add_and_normalize
from stretto.kernels.rotary import Rotation, rotate_and_store
from stretto.kernels.rotary.reference import rotate
from stretto.nn.loss import cross_entropy, linear_cross_entropy

pytestmark = [pytest.mark.gpu, both_passes]

TOKENS = 32768


def contenders(ours, stock, **settings):
    ours, stock = (functools.partial(function, **settings) for function in (ours, stock))
    return {OURS: ours} | in_torch(stock)


def race_with_dropout(benchmark, ours, stock, inputs, backward, **limits):
    checked, timed = (contenders(ours, stock, dropout=rate) for rate in (0.0, 0.1))
    race_passes(benchmark, timed, inputs, backward, checked=checked, **limits)


@pytest.mark.parametrize("post_norm", [False, True], ids=["pre-norm", "post-norm"])
def test_residual_dropout_norm(post_norm, backward, benchmark):
    """As under autocast: a 16-bit branch joins an fp32 residual, and the next matmul wants 16 bits."""

    def ours(x, residual, gain, bias, dropout):
        norm = Norm(gain, bias, 1e-5, True)
        return add_and_normalize(x, residual, norm, dropout=dropout, dtype=HALF, post_norm=post_norm)

    def stock(x, residual, gain, bias, dropout):
        total = residual + F.dropout(x, dropout)
        y = F.layer_norm(total, (768,), gain, bias)
        return y.to(HALF), y if post_norm else total

    inputs = [leaf(TOKENS, 768), *(leaf(*shape, dtype=torch.float32) for shape in [(TOKENS, 768), (768,), (768,)])]
    each = 28 + 4 * post_norm if backward else 12
    race_with_dropout(benchmark, ours, stock, inputs, backward, bytes_moved=each * TOKENS * 768)


def test_bias_gelu_dropout(backward, benchmark):
    def ours(x, bias, dropout):
        return activate(x, "gelu", bias=bias, dropout=dropout)

    def stock(x, bias, dropout):
        return F.dropout(F.gelu(x + bias), dropout)

    race_with_dropout(benchmark, ours, stock, [leaf(TOKENS, 3072), leaf(3072)], backward)


def test_gated_silu(backward, benchmark):
    def stock(x):
        gate, value = x.chunk(2, 1)
        return F.silu(gate) * value

    functions, inputs = contenders(lambda x: activate(x, "silu", gated=True), stock), [leaf(TOKENS // 4, 16384)]
    if peer := liger():
        functions["Liger"] = lambda x: peer.liger_swiglu(*x.chunk(2, 1))
    race_passes(benchmark, functions, inputs, backward)


def test_head_norm_and_rotary(backward, benchmark):
    """Qwen3-0.6B's 16 query heads and 8 key heads."""
    positions = torch.arange(TOKENS, dtype=torch.int32, device=DEVICE) % 2048
    angles = torch.rand(2048, 64, device=DEVICE) * 7
    table = torch.cat([angles.cos(), angles.sin()], 1)

    def ours(qkv, *gains):
        return rotate_and_store(qkv, 16, positions, Rotation(table, *gains, 1e-6))

    def stock(qkv, *gains):
        qk, v = qkv.split([24, 8], 1)
        return *rotate(qk, 16, positions, Rotation(table, *gains, 1e-6)).split([16, 8], 1), v

    functions, inputs = contenders(ours, stock), [leaf(TOKENS, 32, 128), leaf(128), leaf(128)]
    race_passes(benchmark, functions, inputs, backward, bytes_moved=inputs[0].nbytes * (4.25 if backward else 1.5))


@pytest.mark.parametrize("classes", [50304, 50257, 128256])
def test_cross_entropy(classes, backward, benchmark):
    labels, inputs = torch.randint(classes, (TOKENS // 8,), device=DEVICE), [leaf(TOKENS // 8, classes)]
    functions = contenders(cross_entropy, F.cross_entropy, target=labels)
    if peer := liger():
        functions["Liger"] = lambda logits: peer.liger_cross_entropy(logits, labels)
    race_passes(benchmark, functions, inputs, backward)


@pytest.mark.parametrize(("width", "classes"), [(768, 50304), (768, 50257), (2048, 128256)])
def test_linear_cross_entropy(width, classes, backward, benchmark):
    rows = TOKENS // 2
    labels, inputs = (
        torch.randint(classes, (rows,), device=DEVICE),
        [leaf(rows, width), leaf(classes, width, scale=0.02)],
    )

    def stock(x, weight, target):
        return F.cross_entropy(F.linear(x, weight).float(), target)

    functions = contenders(linear_cross_entropy, stock, target=labels)
    if peer := liger():
        functions["Liger"] = lambda x, weight: peer.liger_fused_linear_cross_entropy(x, weight, labels).float()
    flops = (6 if backward else 2) * rows * width * classes
    race_passes(benchmark, functions, inputs, backward, flops=flops)
