"""Attention beside each of torch's backends, FlexAttention and torch.compile. The limit is the device's matmul rate."""

import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.harness import DEVICE, eager, graphed
from bench.passes import HALF, check_agreement, compiled, leaf, race_passes
from bench.report import OURS
from stretto.kernels.attention import plans
from stretto.nn.attention import scaled_dot_product_attention

pytestmark = pytest.mark.gpu

BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
MOST_SCORES = 1 << 28  # beyond this the math backend is left out: each graph of it would keep many gigabytes

# [batch, heads, length, size] and causality, with the targets forward and with backward.
AIMED = {((32, 12, 512, 64), False): ("1.1x", "1.1x"), ((4, 16, 4096, 128), True): ("1.0x", "0.95x")}
ODD = [((8, 12, 1024, 64), True), ((64, 12, 197, 64), False), ((2, 8, 4001, 40), False), ((2, 8, 3000, 256), True)]
PADDED = (64, 12, 512, 64)

passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "with-backward"])
device_time = functools.partial(graphed, repeats=5)


def through(backend, function):
    def call(*inputs):
        with sdpa_kernel(backend):
            return function(*inputs)

    return call


def takes(function, inputs):
    """Whether a backend has a kernel for these inputs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            function(*inputs)
    except RuntimeError as error:
        if "No available kernel" not in str(error) and "No viable backend" not in str(error):
            raise
        return False
    return True


def peers(stock, inputs):
    """`stock` as torch would run it, through each backend that takes it, and compiled."""
    q, k = inputs[:2]
    named = {name: through(backend, stock) for name, backend in BACKENDS.items()}
    if q.shape[:-1].numel() * k.shape[-2] > MOST_SCORES:
        del named["math"]
    return {"eager": stock, "compiled": compiled(stock)} | {name: f for name, f in named.items() if takes(f, inputs)}


def flex(allowed, batch, length):
    """Its block mask is built once, and is not timed."""
    blocks = allowed and create_block_mask(allowed, batch, None, length, length, device=DEVICE)
    function = torch.compile(flex_attention, dynamic=False)
    return {"FlexAttention": lambda q, k, v: function(q, k, v, block_mask=blocks, enable_gqa=True)}


def flops(shape, scores_a_head, backward):
    """Two products forward, and five more backward."""
    return 2 * shape[1] * shape[3] * float(scores_a_head) * (7 if backward else 2)


def dense(shape, causal, key_heads=None, dtype=HALF):
    batch, heads, length, size = shape
    inputs = [leaf(*shape, dtype=dtype), *(leaf(batch, key_heads or heads, length, size, dtype=dtype) for _ in "kv")]
    options = dict(is_causal=causal, enable_gqa=key_heads is not None)
    functions = {OURS: functools.partial(scaled_dot_product_attention, **options)}
    functions |= peers(lambda *operands: F.scaled_dot_product_attention(*operands, **options), inputs)
    functions |= flex((lambda b, h, query, key: key <= query) if causal else None, None, length)
    return functions, inputs, batch * length**2 / (1 + causal)


def run(benchmark, functions, inputs, scores_a_head, backward, target=None):
    check_agreement(functions, inputs, backward)
    work = flops(inputs[0].shape, scores_a_head, backward)
    race_passes(benchmark, functions, inputs, backward, timer=device_time, flops=work, target=target)


@passes
@pytest.mark.parametrize("case", [*(pytest.param(case, marks=pytest.mark.quick) for case in AIMED), *ODD], ids=str)
def test_attention(case, backward, benchmark):
    run(benchmark, *dense(*case), backward, AIMED[case][backward] if case in AIMED else None)


@passes
def test_grouped_heads(backward, benchmark):
    run(benchmark, *dense((2, 32, 4096, 128), True, key_heads=8), backward)


@passes
def test_float32(backward, benchmark):
    functions, inputs, _ = dense((8, 12, 512, 64), False, dtype=torch.float32)
    check_agreement(functions, inputs, backward)
    race_passes(benchmark, functions, inputs, backward, timer=device_time)


@pytest.mark.quick
@pytest.mark.parametrize("case", [*AIMED, ODD[0]], ids=str)
def test_gluon_plan(case, benchmark):
    """The Gluon forward kernel, whether or not this Triton is in `plans.HOPPER_CHECKED_ON`, beside the portable one."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    functions, inputs, scores = dense(*case)
    ours = functions[OURS]
    functions["our portable kernel"] = mock.patch.object(plans, "HOPPER_CHECKED_ON", ())(lambda *x: ours(*x))
    functions[OURS] = mock.patch.object(plans, "HOPPER_CHECKED_ON", (triton.__version__,))(lambda *x: ours(*x))
    run(benchmark, functions, inputs, scores, False, AIMED[case][0] if case in AIMED else None)


@passes
@pytest.mark.quick
@pytest.mark.parametrize("given", ["key-mask", "lengths"])
def test_padded_batch(given, backward, benchmark):
    """Lengths are drawn from 32 to the full length. torch gets a key mask, and so also attends from padded queries."""
    batch, _, length, _ = PADDED
    inputs, lengths = [leaf(*PADDED) for _ in "qkv"], torch.randint(32, length + 1, (batch,), device=DEVICE).int()
    mask = (torch.arange(length, device=DEVICE) < lengths[:, None])[:, None, None]
    functions = peers(lambda *operands: F.scaled_dot_product_attention(*operands, mask), inputs)
    functions |= flex(lambda b, h, query, key: key < lengths[b], batch, length)
    if given == "key-mask":
        functions[OURS] = functools.partial(scaled_dot_product_attention, attn_mask=mask)
        run(benchmark, functions, inputs, lengths.sum() * length, backward, "2x")
        return
    functions[OURS] = functools.partial(scaled_dot_product_attention, query_lengths=lengths, key_lengths=lengths)
    check_agreement({name: lambda *x, f=f: f(*x) * mask.mT for name, f in functions.items()}, inputs, backward)
    work, target = flops(PADDED, lengths.square().sum(), backward), "2.5x" if backward else "3x"
    race_passes(benchmark, functions, inputs, backward, timer=device_time, flops=work, target=target)


@passes
@pytest.mark.parametrize("shape", [(32, 12, 512, 64), (1024, 6, 49, 32)], ids=str)
def test_learned_bias(shape, backward, benchmark):
    batch, heads, length, _ = shape
    inputs = [*(leaf(*shape) for _ in "qkv"), leaf(1, heads, length, length)]
    functions = {OURS: scaled_dot_product_attention} | peers(lambda *x: F.scaled_dot_product_attention(*x), inputs)
    run(benchmark, functions, inputs, batch * length**2, backward)


@passes
def test_dropout(backward, benchmark):
    """Each draws its own mask, so results are compared without it."""

    def contenders(rate):
        stock = peers(lambda *operands: F.scaled_dot_product_attention(*operands, dropout_p=rate), inputs)
        return {OURS: functools.partial(scaled_dot_product_attention, dropout_p=rate)} | stock

    batch, _, length, _ = PADDED
    inputs = [leaf(*PADDED) for _ in "qkv"]
    check_agreement(contenders(0.0), inputs, backward)
    work = flops(PADDED, batch * length**2, backward)
    race_passes(benchmark, contenders(0.1), inputs, backward, timer=device_time, flops=work)


@passes
@pytest.mark.quick
def test_small_attention_host_time(backward, benchmark):
    functions, inputs, _ = dense((1, 12, 32, 64), False)
    check_agreement(functions, inputs, backward)
    timer = functools.partial(eager, repeats=1000)
    race_passes(benchmark, functions, inputs, backward, timer=timer, target="within 1.15x of torch")
