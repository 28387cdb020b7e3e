import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stretto.kernels import runtime
from stretto.kernels.backend import Path, record_paths
from stretto.nn import recurrent
from tests.compare import assert_as_accurate
from tests.conftest import HAS_GPU

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def _no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")


def twins(name, *args, module=recurrent, **options):
    stock, ours = getattr(nn, name)(*args, **options), getattr(module, name)(*args, **options)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def floats(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def results(layer, *inputs, call=None):
    """The outputs, and the gradients of the inputs and parameters."""
    dtype = next(layer.parameters()).dtype
    inputs = tree_map_only(is_float, lambda x: x.detach().to(dtype).requires_grad_(), inputs)
    outputs = floats((call or type(layer).__call__)(layer, *inputs))
    incoming = [((torch.arange(y.numel(), device=y.device) * 37 % 13 - 5) / 4).view(y.shape).to(y) for y in outputs]
    return outputs, torch.autograd.grad(outputs, [*floats(inputs), *layer.parameters()], incoming)


def assert_matches(ours, stock, *inputs, call=None):
    with record_paths() as calls:
        got = results(ours, *inputs, call=call)
    assert set(calls) == {("recurrent", Path.TRITON)}
    expected, exact = (results(layer, *inputs, call=call) for layer in (stock, copy.deepcopy(stock).double()))
    for factor, *lists in zip((2, 3), got, expected, exact, strict=True):
        for three in zip(*lists, strict=True):
            assert_as_accurate(*three, factor)


def state_for(layer, *batch):
    weight = layer.weight_hh_l0
    count = layer.num_layers * (1 + layer.bidirectional)
    h, c = (torch.randn(count, *batch, width).to(weight) for width in (weight.shape[1], layer.hidden_size))
    return (h, c) if layer.mode == "LSTM" else h


LAYERS = {
    "lstm": ("LSTM", dict(num_layers=2, bidirectional=True, batch_first=True)),
    "projected": ("LSTM", dict(num_layers=2, proj_size=2, bias=False)),
    "gru": ("GRU", dict(bidirectional=True)),
    "relu": ("RNN", dict(nonlinearity="relu", batch_first=True)),
}
every_layer = pytest.mark.parametrize(("name", "options"), LAYERS.values(), ids=LAYERS)


@every_layer
@pytest.mark.parametrize("form", ["batched", "unbatched", "packed"])
def test_matches_torch(name, options, form, device):
    ours, stock = twins(name, 3, 5, device=device, **options)
    x = torch.randn(2, 3, device=device) if form == "unbatched" else torch.randn(2, 2, 3, device=device)
    if form == "packed":
        x = pack_padded_sequence(x, [1, 2], enforce_sorted=False)
    assert_matches(ours, stock, x, state_for(stock) if form == "unbatched" else state_for(stock, 2))


def by_lengths(lengths):
    def call(layer, x):
        if isinstance(layer, (recurrent.LSTM, recurrent.GRU)):
            return layer(x, lengths=lengths)
        y, state = layer(pack_padded_sequence(x, lengths.cpu(), layer.batch_first, enforce_sorted=False))
        return pad_packed_sequence(y, layer.batch_first, total_length=x.shape[layer.batch_first])[0], state

    return call


def test_lengths_equal_packing_whatever_the_padding_holds(device):
    x = torch.randn(2, 4, 3, device=device)
    x[0, 1:] = x[1, 3:] = math.nan
    layers = twins("LSTM", 3, 5, bidirectional=True, batch_first=True, device=device)
    assert_matches(*layers, x, call=by_lengths(torch.tensor([1, 3], device=device)))


def test_lengths_out_of_range_are_clamped(device):
    layer, x = recurrent.GRU(3, 5, bidirectional=True, device=device), torch.randn(2, 2, 3, device=device)
    wild, tame = (layer(x, lengths=lengths) for lengths in ([-(2**40) + 1, 2**40], [0, 2]))
    torch.testing.assert_close(wild, tame, rtol=0, atol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_a_reset_parts_a_sequence_in_both_directions(packed, device):
    ours, stock = twins("GRU", 3, 5, bidirectional=True, device=device)
    x, reset = torch.randn(3, 1, 3, device=device), torch.tensor([[False], [False], [True]], device=device)
    expected = torch.cat([stock(x[:2])[0], stock(x[2:])[0]])
    if packed:
        y = ours(pack_padded_sequence(x, [3]), reset=pack_padded_sequence(reset, [3]))[0].data[:, None]
    else:
        y = ours(x, reset=reset)[0]
    torch.testing.assert_close(y, expected)


def test_peepholes_are_parameters_that_matter(device):
    layer, x = recurrent.LSTM(3, 5, peepholes=True, device=device), torch.randn(2, 1, 3, device=device)
    stock = nn.LSTM(3, 5, device=device)
    assert stock.load_state_dict(layer.state_dict(), strict=False).unexpected_keys == ["weight_ch_l0"]
    assert not torch.allclose(layer(x)[0], stock(x)[0])
    nn.init.zeros_(layer.weight_ch_l0)
    torch.testing.assert_close(layer(x), stock(x))


@every_layer
def test_on_a_cpu_torch_runs_plain_calls_and_the_reference_runs_extras(name, options):
    ours, stock = twins(name, 3, 5, **options)
    x = torch.randn(2, 2, 3)
    with record_paths() as calls:
        torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=0)
        torch.testing.assert_close(ours(x, lengths=torch.tensor([2, 2])), stock(x))
    assert calls == [("recurrent", Path.DEVICE)] * 2
    assert repr(pickle.loads(pickle.dumps(ours))) == repr(stock)


def test_a_stock_layer_can_change_class(device):
    stock = nn.LSTM(3, 5, device=device)
    swapped = copy.deepcopy(stock)
    swapped.__class__ = recurrent.LSTM
    assert_matches(swapped, stock, torch.randn(2, 1, 3, device=device))


def test_dropout_falls_between_layers_and_only_in_training(device):
    ours, stock = twins("GRU", 3, 5, 2, dropout=1.0, device=device)
    x = torch.randn(2, 1, 3, device=device)
    dropped = ours(x)
    torch.testing.assert_close(dropped, stock(x))
    torch.testing.assert_close(ours.eval()(x), stock.eval()(x))
    assert not torch.allclose(dropped[0], ours(x)[0])


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing_gives_the_same_gradients(selective, device):
    def call(layer, x):
        saved = [torch.ops.aten.mm.default]
        options = dict(context_fn=lambda: create_selective_checkpoint_contexts(saved)) if selective else {}
        return checkpoint(layer, x, use_reentrant=False, **options)

    layer, x = recurrent.GRU(3, 5, 2, dropout=0.5, device=device).half(), torch.randn(2, 1, 3, device=device)
    torch.manual_seed(1)
    plain = results(layer, x)
    torch.manual_seed(1)
    torch.testing.assert_close(results(layer, x, call=call), plain, rtol=0, atol=0)


def test_an_empty_batch_gives_zero_gradients(device):
    outputs, gradients = results(recurrent.LSTM(3, 20, device=device), torch.randn(2, 0, 3, device=device))
    assert [y.shape for y in outputs] == [(2, 0, 20), (1, 0, 20), (1, 0, 20)]
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_backward_twice_with_odd_gradients_that_it_leaves_alone(name, device):
    """The first pass keeps what was saved, and the last overwrites it."""
    ours, stock = twins(name, 3, 5, device=device)
    x, wide = torch.randn(2, 2, 3, device=device), torch.randn(2, 2, 11, device=device)
    before = wide.clone()
    for layer in (ours, stock):
        y = layer(x)[0]
        y.sum().backward(retain_graph=True)
        y.backward(wide[..., 1::2], retain_graph=True)
        y.backward(wide[..., 1:6])
    assert torch.equal(wide, before)
    torch.testing.assert_close([p.grad for p in ours.parameters()], [p.grad for p in stock.parameters()])


def test_frozen_weights_in_eval_mode_still_backpropagate(device):
    ours, stock = twins("LSTM", 3, 5, device=device)
    x = torch.randn(2, 1, 3, device=device, requires_grad=True)
    y, (h, c) = ours.eval().requires_grad_(False)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(stock(x)[0].sum(), x))
    assert not any(state.detach_().requires_grad for state in (h, c))  # views would refuse this


def test_a_second_derivative_is_refused(device):
    x = torch.randn(2, 1, 3, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(recurrent.RNN(3, 5, device=device)(x)[0].sum(), x, create_graph=True)


def after_a_step(layer, x):
    layer(x)[0].sum().backward()
    torch.optim.SGD(layer.parameters(), 0.5).step()
    return layer(x)


def after_old_weight_norm(layer, x):
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(layer, "weight_hh_l0")
    return after_a_step(layer, x)


def after_assignment(layer, x):
    layer.load_state_dict({name: -value for name, value in layer.state_dict().items()}, assign=True)
    return layer(x)


CHANGES = {
    "step": after_a_step,
    "old-weight-norm": after_old_weight_norm,
    "weight-norm": lambda layer, x: after_a_step(nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0"), x),
    "functional": lambda layer, x: torch.func.functional_call(layer, {"weight_hh_l0": -layer.weight_hh_l0}, x),
    "assign": after_assignment,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_new_weights_are_the_ones_used(change, device):
    ours, stock = twins("GRU", 3, 5, device=device)
    x = torch.randn(2, 1, 3, device=device)
    before, after = ours(x), change(ours, x)
    torch.testing.assert_close(after, change(stock, x))
    assert not torch.allclose(before[0], after[0])


def test_conv1d_into_lstm_under_autocast(device):
    ours, stock = twins("LSTM", 3, 5, batch_first=True, device=device)
    conv, x, state = nn.Conv1d(2, 3, 2, device=device), torch.randn(2, 2, 4, device=device), state_for(stock, 2)

    def call(layer, x, state):
        with torch.autocast(device.type, torch.float16, enabled=layer is ours):
            return layer(conv(x).mT, state)

    got = results(ours, x, state, call=call)
    assert {y.dtype for y in got[0]} == {torch.float16}
    torch.testing.assert_close(got, results(stock, x, state, call=call), rtol=0.01, atol=0.003, check_dtype=False)


def test_nan_stays_in_its_own_sequence(device):
    x = torch.randn(2, 2, 3, device=device)
    x[0, 1, 0] = math.nan
    y = recurrent.LSTM(3, 20, device=device)(x)[0]
    assert y[:, 1].isnan().all()
    assert y[:, 0].isfinite().all()


MISTAKES = {
    "four-dimensions": lambda ones, state: (ones(2, 1, 1, 3),),
    "input-size": lambda ones, state: (ones(2, 1, 4),),
    "input-dtype": lambda ones, state: (ones(2, 1, 3).half(),),
    "no-steps": lambda ones, state: (ones(0, 1, 3),),
    "state-batch": lambda ones, state: (ones(2, 1, 3), state(1, 2, 5)),
    "state-width": lambda ones, state: (ones(2, 3), state(1, 4)),
    "state-unbatched": lambda ones, state: (ones(2, 1, 3), state(1, 5)),
    "state-batched": lambda ones, state: (ones(2, 3), state(1, 1, 5)),
}


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_raises_what_torch_raises_before_any_launch(name, mistake, device, monkeypatch):
    def ones(*shape):
        return torch.ones(shape, device=device)

    ours, stock = twins(name, 3, 5, device=device)
    inputs = mistake(ones, lambda *shape: (ones(*shape), ones(*shape)) if name == "LSTM" else ones(*shape))
    monkeypatch.setattr(runtime, "launch", None)
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        stock(*inputs)
    with pytest.raises(theirs.type) as raised:
        ours(*inputs)
    assert "dtype" in str(raised.value) or str(raised.value) == str(theirs.value)


def test_bad_extras_are_refused(device):
    layer, x = recurrent.GRU(3, 5, device=device), torch.ones(3, 2, 3, device=device)
    with pytest.raises(RuntimeError, match=r"reset of shape \[3, 2\]"):
        layer(x, reset=torch.ones(2, 3, dtype=torch.bool, device=device))
    with pytest.raises(ValueError, match="lengths of its own"):
        layer(pack_padded_sequence(x, [3, 2]), lengths=torch.tensor([3, 2]))
    for sizes in ([2, 2], [1, 2], [4, -1]):
        with pytest.raises(RuntimeError, match="batch_sizes must never rise"):
            layer(PackedSequence(x[:, 0], torch.tensor(sizes)))


def compiled(function, device):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")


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


def test_four_threads_make_the_first_call_together(device):
    ours, stock = twins("GRU", 3, 7, device=device)
    inputs = torch.randn(4, 2, 1, 3, device=device)
    with ThreadPoolExecutor(4) as threads:
        torch.testing.assert_close(list(threads.map(ours, inputs)), list(map(stock, inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "hidden"), [("LSTM", 128), ("LSTM", 300), ("GRU", 5), ("GRU", 300), ("RNN", 300)])
def test_4000_steps(name, hidden, dtype, device):
    layers = twins(name, 16, hidden, device=device, dtype=dtype)
    assert_matches(*layers, torch.randn(4000, 4, 16, device=device, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [64, 512, 1024])
def test_tf32_is_as_accurate_as_cudnns(hidden, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    assert_matches(*twins("LSTM", 256, hidden, device=device), torch.randn(100, 64, 256, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_large_projected_bidirectional_packed_stack(dtype, device):
    layers = twins("LSTM", 80, 600, 2, bidirectional=True, proj_size=200, device=device, dtype=dtype)
    x = torch.randn(40, 70, 80, device=device, dtype=dtype)
    packed = pack_padded_sequence(x, torch.randint(1, 41, (70,)), enforce_sorted=False)
    assert_matches(*layers, packed, state_for(layers[1], 70))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [16, 160])
def test_65536_sequences(hidden, device):
    layers = twins("GRU", 8, hidden, device=device)
    assert_matches(*layers, torch.randn(2, 65536, 8, device=device))


@pytest.mark.gpu
def test_gates_past_2_to_the_31_elements(device, request):
    request.addfinalizer(torch.cuda.empty_cache)  # other workers share the card
    layer = recurrent.LSTM(8, 256, batch_first=True, device=device, dtype=torch.float16).requires_grad_(False)
    x = torch.randn(1, 1030, 8, device=device).half().repeat(2048, 1, 1).requires_grad_()
    y = layer(x)[0]
    y.sum().backward()
    torch.testing.assert_close((y[-1], x.grad[-1]), (y[0], x.grad[0]))


@pytest.mark.gpu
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


@pytest.mark.gpu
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


@pytest.mark.gpu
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


@pytest.mark.parametrize(("name", "widths"), [("LSTM", 6), ("GRU", 5), ("RNN", 2)])
def test_what_training_saves(name, widths, device):
    """Beside the input and the weights, this many hidden widths a step, as the docs say."""
    layer, x, saved = getattr(recurrent, name)(3, 5, device=device), torch.randn(7, 1, 3, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        layer(x)
    assert sum(tensor.numel() for tensor in saved if len(tensor) == 7) == x.numel() + 7 * 5 * widths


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
