"""LayerNorm and RMSNorm beside torch, torch.compile and Liger. The limit is the device's copy bandwidth."""

import pytest
import torch.nn.functional as F

from bench.harness import cases, graphed
from bench.passes import both_passes, in_torch, leaf, liger, race_passes
from bench.report import OURS
from stretto.kernels.norm import Norm, is_small, normalize
from stretto.nn.normalization import layer_norm, rms_norm

pytestmark = pytest.mark.gpu

AIMED = [(65536, 768), (16384, 4096)]
ODD = [(50001, 1025), (400000, 100), (12000, 5120), (1024, 65536)]


def contenders(kind, rows, width):
    """Each one's function, and the inputs."""
    if kind == "layer":
        ours, stock, inputs = layer_norm, F.layer_norm, [leaf(rows, width), leaf(width), leaf(width)]
    else:
        ours, stock, inputs = rms_norm, F.rms_norm, [leaf(rows, width), leaf(width)]
    functions = {OURS: lambda x, *parameters: ours(x, (width,), *parameters, 1e-5)}
    functions |= in_torch(lambda x, *parameters: stock(x, (width,), *parameters, 1e-5))
    if (peer := liger()) and width <= 8192:
        function = peer.liger_layer_norm if kind == "layer" else peer.liger_rms_norm
        functions["Liger"] = lambda *tensors: function(*tensors, 1e-5)
    return functions, inputs


@both_passes
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize(("rows", "width"), cases(AIMED + ODD, quick=AIMED))
def test_norm(rows, width, kind, backward, benchmark):
    race_passes(benchmark, *contenders(kind, rows, width), backward, timer=graphed)


@both_passes
@pytest.mark.parametrize("rows", [pytest.param(512, marks=pytest.mark.quick), 4096, 8192, 12288, 16384])
def test_small_norm_host_time(rows, backward, benchmark):
    """The hand-over to torch belongs where our kernel overtakes eager torch."""
    functions, inputs = contenders("layer", rows, 768)
    if is_small(inputs[0].detach().requires_grad_(backward)):
        functions["our kernel"] = lambda x, gain, bias: normalize(x, Norm(gain, bias, 1e-5, True))
    race_passes(benchmark, functions, inputs, backward)
