"""The recurrent layers under torch.compile, which refuses torch's own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.nn.utils.rnn import pack_padded_sequence

from stretto.nn import recurrent
from tests.conftest import HAS_GPU
from tests.nn.twins import compiled, results, twins


def test_a_full_graph_compile_equals_eager(device):
    layer = recurrent.LSTM(3, 5, device=device)

    def call(layer, x):
        return layer(x, lengths=torch.full((2,), x.shape[0] - 1, device=device))

    fast = compiled(call, device)
    for length in (17, 33) if HAS_GPU else (3, 5):
        x = torch.randn(2, length, 3, device=device).transpose(0, 1)
        torch.testing.assert_close(results(layer, x, call=fast), results(layer, x, call=call))


def test_a_full_graph_compile_takes_a_packed_sequence(device):
    layer = recurrent.GRU(3, 5, bidirectional=True, device=device)
    x = pack_padded_sequence(torch.randn(3, 2, 3, device=device), [2, 3], enforce_sorted=False)
    fast = compiled(lambda layer, x: layer(x), device)
    torch.testing.assert_close(results(layer, x, call=fast), results(layer, x))


def test_a_full_graph_compile_trains_on_a_cpu():
    layer, x = recurrent.LSTM(3, 5), torch.randn(2, 1, 3)
    fast = compiled(lambda layer, x: layer(x), x.device)
    torch.testing.assert_close(results(layer, x, call=fast), results(layer, x))


@pytest.mark.parametrize("which", [0, 1], ids=["ours", "stock"])
def test_on_a_cpu_a_compiled_model_still_leaves_its_lstm_to_torch(which):
    layer, x, counter = twins("LSTM", 3, 5)[which], torch.randn(2, 1, 3), CompileCounterWithBackend("aot_eager")

    def call(layer, x):
        return layer(x.sin())[0].cos()

    torch.compiler.reset()
    fast = torch.compile(call, backend=counter)
    torch.testing.assert_close(results(layer, x, call=fast), results(layer, x, call=call))
    assert counter.op_count <= 2


def test_any_thread_may_compile_a_layer_on_the_kernels_into_one_graph(device):
    layer, x, counter = recurrent.GRU(3, 5, device=device), torch.randn(2, 1, 3, device=device), CompileCounter()
    torch.compiler.reset()
    with ThreadPoolExecutor(1) as thread:
        y = thread.submit(torch.compile(lambda x: layer(x.sin())[0].cos(), backend=counter), x).result()
    torch.testing.assert_close(y, layer(x.sin())[0].cos())
    assert counter.frame_count == 1
