import functools

import pytest
import torch
import torch.nn.functional as F

from stretto.nn.normalization import layer_norm, rms_norm
from tests.nn.twins import assert_same_error, check, compiled, randomized, results, twins

LAYERS = {
    "layer": ("LayerNorm", (17,), {}),
    "layer-2d": ("LayerNorm", ((3, 17),), dict(eps=0.1, bias=False)),
    "layer-bare": ("LayerNorm", ((2, 3, 17),), dict(elementwise_affine=False)),
    "rms": ("RMSNorm", (17,), {}),
    "rms-2d": ("RMSNorm", ((3, 17), 0.1), {}),
}


def norms(name, device, dtype=torch.float32):
    kind, args, options = LAYERS[name]
    ours, stock = twins(kind, *args, **options, device=device, dtype=dtype)
    ours.load_state_dict(randomized(stock).state_dict())
    return ours, stock


def assert_matches(ours, stock, x):
    stock.eps = stock.eps or torch.finfo(torch.float32).eps  # its copy in float64 would take another default
    assert check(stock, x, ours=ours) == {"norm": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_torchs(name, dtype, device):
    """The rows are small enough for eps to matter."""
    assert_matches(*norms(name, device, dtype), (torch.randn(2, 3, 17, device=device, dtype=dtype) + 2) / 100)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["layer", "rms"])
def test_autocast_gives_torchs_dtypes(name, dtype, device):
    with torch.autocast(device.type, torch.float16):
        assert_matches(*norms(name, device), torch.randn(5, 17, device=device, dtype=dtype) + 2)


@pytest.mark.parametrize("shape", [(17,), (0, 17), (2, 0, 17)])
@pytest.mark.parametrize("name", ["layer", "rms"])
def test_a_vector_and_an_empty_batch(name, shape, device):
    assert_matches(*norms(name, device), torch.randn(shape, device=device))


@pytest.mark.parametrize("name", LAYERS)
def test_the_reference_path_equals_torch(name):
    ours, stock = norms(name, "cpu")
    x = torch.randn(2, 3, 17)
    torch.testing.assert_close(results(ours, x), results(stock, x))


def test_a_full_graph_compile_equals_eager(device):
    layers = torch.nn.Sequential(norms("layer-2d", device)[0], norms("rms", device)[0])
    x = torch.randn(2, 17, 3, device=device).mT
    torch.testing.assert_close(results(compiled(layers, device), x), results(layers, x))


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
