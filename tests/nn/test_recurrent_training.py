"""What autograd, optimizers and autocast expect of the recurrent layers."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stretto.nn import recurrent
from tests.nn.test_recurrent import state_for
from tests.nn.twins import results, twins


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing_gives_the_same_gradients(selective, device):
    def call(layer, x):
        saved = [torch.ops.aten.mm.default]
        options = dict(context_fn=lambda: create_selective_checkpoint_contexts(saved)) if selective else {}
        return checkpoint(layer, x, use_reentrant=False, **options)

    layer, x = recurrent.GRU(3, 5, 2, dropout=0.5, device=device).half(), torch.randn(2, 1, 3, device=device).half()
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


@pytest.mark.parametrize(("name", "widths"), [("LSTM", 6), ("GRU", 5), ("RNN", 2)])
def test_what_training_saves(name, widths, device):
    """Beside the input and the weights, this many hidden widths a step, as the docs say."""
    layer, x, saved = getattr(recurrent, name)(3, 5, device=device), torch.randn(7, 1, 3, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        layer(x)
    assert sum(tensor.numel() for tensor in saved if len(tensor) == 7) == x.numel() + 7 * 5 * widths
