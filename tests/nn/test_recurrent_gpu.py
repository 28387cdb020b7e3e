"""The recurrent layers at sizes, and in ways, that only a GPU shows."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from stretto.nn import recurrent
from tests.nn.test_recurrent import assert_matches, state_for
from tests.nn.twins import results, twins

pytestmark = pytest.mark.gpu
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "hidden"), [("LSTM", 128), ("LSTM", 300), ("GRU", 5), ("GRU", 300), ("RNN", 300)])
def test_4000_steps(name, hidden, dtype, device):
    layers = twins(name, 16, hidden, device=device, dtype=dtype)
    assert_matches(*layers, torch.randn(4000, 4, 16, device=device, dtype=dtype))


@pytest.mark.parametrize("hidden", [64, 512, 1024])
def test_tf32_is_as_accurate_as_cudnns(hidden, device):
    torch.backends.cudnn.rnn.fp32_precision = "tf32"  # conftest.py puts it back
    assert_matches(*twins("LSTM", 256, hidden, device=device), torch.randn(100, 64, 256, device=device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_large_projected_bidirectional_packed_stack(dtype, device):
    layers = twins("LSTM", 80, 600, 2, bidirectional=True, proj_size=200, device=device, dtype=dtype)
    x = torch.randn(40, 70, 80, device=device, dtype=dtype)
    packed = pack_padded_sequence(x, torch.randint(1, 41, (70,)), enforce_sorted=False)
    assert_matches(*layers, packed, state_for(layers[1], 70))


@pytest.mark.parametrize("hidden", [16, 160])
def test_65536_sequences(hidden, device):
    layers = twins("GRU", 8, hidden, device=device)
    assert_matches(*layers, torch.randn(2, 65536, 8, device=device))


def test_gates_past_2_to_the_31_elements(device):
    layer = recurrent.LSTM(8, 256, batch_first=True, device=device, dtype=torch.float16).requires_grad_(False)
    x = torch.randn(1, 1030, 8, device=device).half().repeat(2048, 1, 1).requires_grad_()
    y = layer(x)[0]
    y.sum().backward()
    torch.testing.assert_close((y[-1], x.grad[-1]), (y[0], x.grad[0]))


def test_two_layers_on_two_streams(device):
    """Each fills the GPU, so they would deadlock if both were half started."""
    layer, x = recurrent.LSTM(64, 1024, device=device).half(), torch.randn(200, 64, 64, device=device).half()
    alone, streams, together = results(layer, x), [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream in streams * 5:
        with torch.cuda.stream(stream):
            together.append(results(layer, x))
    torch.cuda.synchronize()
    torch.testing.assert_close(together, [alone] * 10, rtol=0, atol=0)


def test_nothing_waits_for_the_device(device):
    layer, x = recurrent.LSTM(8, 256, device=device), torch.randn(5, 3, 8, device=device)
    lengths, packed = torch.tensor([5, 4, 2], device=device), pack_padded_sequence(x, [5, 4, 2])
    torch.cuda.set_sync_debug_mode("error")
    try:
        padded, unpadded = layer(x, lengths=lengths), layer(packed)
        (padded[0].sum() + unpadded[0].data.sum()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(padded[1], unpadded[1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("options", [{}, dict(num_layers=2, bidirectional=True)], ids=["one", "four"])
def test_training_takes_no_more_memory_than_cudnn(name, options, dtype, device):
    def peak(layer):
        layer(x)[0].sum().backward()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        layer(x)[0].sum().backward()
        return torch.cuda.max_memory_allocated() - before

    ours, stock = twins(name, 512, 512, device=device, dtype=dtype, **options)
    x = torch.randn(512, 64, 512, device=device, dtype=dtype, requires_grad=True)
    assert peak(ours) <= peak(stock)
