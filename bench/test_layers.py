"""Everything in `stretto.nn` with its usual settings, beside torch. Host time counts.

On a CPU both sides run torch's own ops, so this measures our wrappers. The other files go deeper into each kernel.
"""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.harness import DEVICE, ON_GPU
from bench.passes import HALF, MAX_ERROR, in_torch, leaf, race_passes, with_twin
from bench.report import OURS
from stretto.nn import functional

HEADS = 4
# Batch, length and width.
if ON_GPU:
    SIZES = {"small": (1, 32, 256), "odd": (7, 333, 600), "large": (32, 1024, 1024)}
    PASSES = [(size, passes) for size in SIZES for passes in ("forward", "with-backward")]
else:
    SIZES = {"small": (1, 16, 64), "odd": (3, 77, 200)}
    PASSES = [("small", "forward"), ("odd", "with-backward")]

every_pass = pytest.mark.parametrize(("size", "passes"), PASSES)


def transformer(kind, width, **depths):
    return kind(width, HEADS, dim_feedforward=4 * width, dropout=0.0, activation="gelu", batch_first=True, **depths)


def labels(x):
    return torch.randint(x.shape[-1], x.shape[:2], device=DEVICE).flatten()


# How to build each of a given width, and to make its arguments of x: [batch, length, width].
ONCE, TWICE = (lambda x: [x]), (lambda x: [x, x.flip(1)])
LAYERS = {
    "LayerNorm": (nn.LayerNorm, ONCE),
    "RMSNorm": (lambda width: nn.RMSNorm(width, 1e-6), ONCE),
    "CrossEntropyLoss": (lambda _: nn.CrossEntropyLoss(), lambda x: [x.flatten(0, 1), labels(x)]),
    "Conv1d": (lambda width: nn.Conv1d(width, width, 3, padding=1), lambda x: [x.mT.contiguous()]),
    "MultiheadAttention": (lambda width: nn.MultiheadAttention(width, HEADS, batch_first=True), lambda x: [x, x, x]),
    "TransformerEncoderLayer": (functools.partial(transformer, nn.TransformerEncoderLayer), ONCE),
    "TransformerDecoderLayer": (functools.partial(transformer, nn.TransformerDecoderLayer), TWICE),
    "TransformerEncoder": (
        lambda width: nn.TransformerEncoder(transformer(nn.TransformerEncoderLayer, width), 2),
        ONCE,
    ),
    "TransformerDecoder": (
        lambda width: nn.TransformerDecoder(transformer(nn.TransformerDecoderLayer, width), 2),
        TWICE,
    ),
    "Transformer": (functools.partial(transformer, nn.Transformer, num_encoder_layers=1, num_decoder_layers=1), TWICE),
}
for kind in (nn.LSTM, nn.GRU, nn.RNN):
    LAYERS[kind.__name__] = (lambda width, kind=kind: kind(width, width, batch_first=True), ONCE)
for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell):  # with a state: from none, the recurrent weights would do no work
    states = (lambda h: (h, -h)) if kind is nn.LSTMCell else (lambda h: h)
    LAYERS[kind.__name__] = (
        lambda width, kind=kind: kind(width, width),
        lambda x, states=states: [x[0], states(x[0].flip(0))],
    )


@every_pass
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, size, passes, benchmark):
    """The limit counts the products with weights alone."""
    (build, arguments), x, backward = LAYERS[name], leaf(*SIZES[size]).detach(), passes != "forward"
    stock, inputs = build(x.shape[-1]).to(DEVICE, HALF), arguments(x)
    rows, weights = inputs[0].numel() // x.shape[-1], sum(w.numel() for w in stock.parameters() if w.ndim > 1)
    # Both sides round at every product of every layer.
    max_error = MAX_ERROR * (2.5 if name.startswith("Transformer") else 1)
    flops = (6 if backward else 2) * rows * weights
    race_passes(benchmark, with_twin(stock), inputs, backward, flops=flops, max_error=max_error)


def attention(batch, length, width):
    inputs = [leaf(batch, HEADS, length, width // HEADS) for _ in "qkv"]
    ours, stock = functional.scaled_dot_product_attention, F.scaled_dot_product_attention
    return (
        lambda *x: ours(*x, is_causal=True),
        lambda *x: stock(*x, is_causal=True),
        inputs,
        2 * batch * length**2 * width,
    )


def head_and_loss(batch, length, width):
    classes = 16 * width + 1
    inputs = [leaf(batch * length, width), leaf(classes, width, scale=0.02)]
    inputs.append(torch.randint(classes, (batch * length,), device=DEVICE))

    def stock(x, weight, target):
        return F.cross_entropy(F.linear(x, weight).float(), target)

    return functional.linear_cross_entropy, stock, inputs, 2 * inputs[0].numel() * classes


def convolution_step(batch, length, width):
    """The next piece of a stream, through a depthwise filter of four taps."""

    def ours(x, state, weight):
        return functional.conv1d_step(x, state, weight, groups=width, activation="silu")

    def stock(x, state, weight):
        joined = torch.cat([state, x], 2)
        return F.silu(F.conv1d(joined, weight, groups=width)), joined[..., -3:]

    return ours, stock, [leaf(batch, width, length), leaf(batch, width, 3), leaf(width, 1, 4)], 0


# Those that no layer above calls in this way. Each gives ours, torch's, the inputs and a forward pass's FLOP.
FUNCTIONS = {
    "scaled_dot_product_attention": attention,
    "linear_cross_entropy": head_and_loss,
    "conv1d_step": convolution_step,
}


@every_pass
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, size, passes, benchmark):
    (ours, stock, inputs, flops), backward = FUNCTIONS[name](*SIZES[size]), passes != "forward"
    race_passes(benchmark, {OURS: ours} | in_torch(stock), inputs, backward, flops=flops * (3 if backward else 1))
