import copy
import functools
import pickle
import re

import pytest
import torch
import torch.nn.functional as F

from stretto.kernels.backend import Path, record_paths
from stretto.nn.normalization import LayerNorm, RMSNorm, layer_norm, rms_norm
from tests.compare import assert_as_accurate
from tests.kernels.training import run

LAYERS = {
    "layer": (LayerNorm, (17,), {}),
    "layer-2d": (LayerNorm, ((3, 17),), dict(eps=0.1, bias=False)),
    "layer-bare": (LayerNorm, ((2, 3, 17),), dict(elementwise_affine=False)),
    "rms": (RMSNorm, (17,), {}),
    "rms-2d": (RMSNorm, ((3, 17), 0.1), {}),
}


def twins(name, device, dtype=torch.float32):
    kind, args, kwargs = LAYERS[name]
    ours, stock = (each(*args, **kwargs, device=device, dtype=dtype) for each in (kind, kind.__base__))
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def results(layer, x):
    x = x.detach().requires_grad_()
    y = layer(x)
    incoming = (torch.arange(y.numel(), device=y.device) % 7 - 3).view(y.shape).to(y)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], incoming)


def check(ours, stock, x):
    with record_paths() as calls:
        got = results(ours, x)
    assert calls == [("norm", Path.TRITON)]
    exact = copy.deepcopy(stock).double()
    exact.eps = stock.eps or torch.finfo(torch.float32).eps
    for index, compared in enumerate(zip(got, results(stock, x), results(exact, x.double()), strict=True)):
        assert_as_accurate(*compared, 3 if index else 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_torchs(name, dtype, device):
    """The rows are small enough for eps to matter."""
    check(*twins(name, device, dtype), (torch.randn(2, 3, 17, device=device, dtype=dtype) + 2) / 100)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["layer", "rms"])
def test_autocast_gives_torchs_dtypes(name, dtype, device):
    with torch.autocast(device.type, torch.float16):
        check(*twins(name, device), torch.randn(5, 17, device=device, dtype=dtype) + 2)


@pytest.mark.parametrize("shape", [(17,), (0, 17), (2, 0, 17)])
@pytest.mark.parametrize("name", ["layer", "rms"])
def test_a_vector_and_an_empty_batch(name, shape, device):
    check(*twins(name, device), torch.randn(shape, device=device))


@pytest.mark.parametrize("name", LAYERS)
def test_the_reference_path_equals_torch(name):
    ours, stock = twins(name, "cpu")
    x = torch.randn(2, 3, 17)
    torch.testing.assert_close(results(ours, x), results(stock, x))


@pytest.mark.parametrize("name", ["layer", "rms"])
def test_a_layer_has_only_torchs_state_and_survives_copying(name, device):
    ours, stock = twins(name, device)
    assert vars(ours).keys() == vars(stock).keys()
    stock.__class__ = type(ours)
    x = torch.randn(3, 17, device=device)
    for other in (stock, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(other) is type(ours)
        assert torch.equal(other(x), ours(x))


def test_new_weights_are_the_ones_used(device):
    ours, stock = twins("layer", device)
    x, weights = torch.randn(3, 17, device=device), {key: 2 * value for key, value in stock.state_dict().items()}
    torch.testing.assert_close(torch.func.functional_call(ours, weights, x), 2 * stock(x))
    ours.load_state_dict(weights, assign=True)
    torch.testing.assert_close(ours(x), 2 * stock(x))


def test_a_full_graph_compile_equals_eager(device):
    layers = torch.nn.Sequential(twins("layer-2d", device)[0], twins("rms", device)[0])
    compiled = torch.compile(layers, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    x = torch.randn(2, 17, 3, device=device).mT.requires_grad_()
    torch.testing.assert_close(run(compiled, [x]), run(layers, [x]))


def assert_same_error(ours, stock, *args, **kwargs):
    with pytest.raises((RuntimeError, ValueError, TypeError, IndexError)) as expected:
        stock(*args, **kwargs)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        ours(*args, **kwargs)


@pytest.mark.parametrize(("ours", "stock"), [(layer_norm, F.layer_norm), (rms_norm, F.rms_norm)])
def test_bad_input_raises_what_torch_raises(ours, stock, device):
    ones = functools.partial(torch.ones, device=device)
    assert_same_error(ours, stock, ones(2, 3), (4,))
    assert_same_error(ours, stock, ones(3), (2, 3))
    assert_same_error(ours, stock, ones(2, 3), ())
    assert_same_error(ours, stock, ones(2, 3), (3,), ones(4))
    assert_same_error(ours, stock, ones(2, 3).long(), (3,))


def test_parameters_of_another_dtype_or_device_are_refused(device):
    x = torch.ones(2, 3, device=device)
    assert_same_error(layer_norm, F.layer_norm, x, (3,), x[0].half())
    with pytest.raises(RuntimeError, match="Expected all tensors to be on"):
        layer_norm(x, (3,), torch.ones(3, device="meta"))
