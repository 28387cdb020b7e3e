"""LayerNorm and RMSNorm beside torch, torch.compile and Liger. The limit is the device's copy bandwidth."""

import functools

import pytest
import torch.nn.functional as F

from bench.harness import eager, graphed
from bench.passes import check_agreement, compiled, leaf, liger, race_passes
from bench.report import OURS
from stretto.kernels.norm import Norm, normalize
from stretto.nn.eager import SMALL_NORM
from stretto.nn.normalization import layer_norm, rms_norm

pytestmark = pytest.mark.gpu

AIMED = [(65536, 768), (16384, 4096)]
ODD = [(50001, 1025), (400000, 100), (12000, 5120), (1024, 65536)]
passes = pytest.mark.parametrize("backward", [False, True], ids=["forward", "with-backward"])


def contenders(kind, rows, width):
    """Each one's function, and the inputs."""
    if kind == "layer":
        ours, stock, inputs = layer_norm, F.layer_norm, [leaf(rows, width), leaf(width), leaf(width)]
    else:
        ours, stock, inputs = rms_norm, F.rms_norm, [leaf(rows, width), leaf(width)]
    functions = {
        OURS: lambda x, *parameters: ours(x, (width,), *parameters, 1e-5),
        "eager": lambda x, *parameters: stock(x, (width,), *parameters, 1e-5),
    }
    functions["compiled"] = compiled(functions["eager"])
    if (peer := liger()) and width <= 8192:
        function = peer.liger_layer_norm if kind == "layer" else peer.liger_rms_norm
        functions["Liger"] = lambda *tensors: function(*tensors, 1e-5)
    return functions, inputs


@passes
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("shape", [*(pytest.param(shape, marks=pytest.mark.quick) for shape in AIMED), *ODD], ids=str)
def test_norm(shape, kind, backward, benchmark):
    """Device time. Forward moves x twice and backward three times, so 95% and 85% of copy make 89% together."""
    functions, inputs = contenders(kind, *shape)
    check_agreement(functions, inputs, backward)
    target = ("89% of copy; 1.8x eager" if backward else "95% of copy") if shape in AIMED else None
    moved = inputs[0].nbytes * (5 if backward else 2)
    race_passes(benchmark, functions, inputs, backward, timer=graphed, bytes_moved=moved, target=target)


@passes
@pytest.mark.parametrize("rows", [pytest.param(512, marks=pytest.mark.quick), 4096, 8192, 12288, 16384])
def test_small_norm_host_time(rows, backward, benchmark):
    """`SMALL_NORM` belongs where our kernel overtakes eager torch."""
    functions, inputs = contenders("layer", rows, 768)
    target = "within 1.15x of torch"
    if inputs[0].numel() < SMALL_NORM:
        functions["our kernel"] = lambda x, gain, bias: normalize(x, Norm(gain, bias, 1e-5, True))
        target += "; a miss, since it is handed over to torch"
    check_agreement(functions, inputs, backward)
    timer = functools.partial(eager, repeats=1000)
    race_passes(benchmark, functions, inputs, backward, timer=timer, target=target)
