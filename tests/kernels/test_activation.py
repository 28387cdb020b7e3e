import math

import pytest
import torch

from stretto.kernels.activation import activate
from tests.kernels.levels import Levels

DEFINITIONS = {
    "relu": lambda x: x * (x > 0),
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "tanh": lambda x: x.sinh() / x.cosh(),
}


def define_activation(x, activation, gated):
    gate, value = x.chunk(2, -1) if gated else (x, 1)
    return DEFINITIONS[activation](gate) * value


class TestActivation(Levels):
    trains = True
    cases = {
        "relu": dict(shape=(3, 1023), activation="relu"),
        "gelu": dict(shape=(3, 1024), activation="gelu", bias=True, layout="transposed"),
        "gelu-tanh": dict(shape=(2, 1025), activation="gelu_tanh", layout="sliced"),
        "tanh": dict(shape=(2, 65, 3), activation="tanh", scale=0.3),
        "gated": dict(shape=(33, 34), activation="silu", gated=True, bias=True),
        "no-rows": dict(shape=(0, 34), activation="silu", gated=True, bias=True),
    }
    model_cases = {"1b": dict(shape=(257, 16384), activation="silu", gated=True)}

    def inputs(self, make, shape, activation, gated=False, bias=False, scale=3, layout="dense"):
        x = make(*shape, scale=scale, layout=layout)
        return dict(x=x, activation=activation, gated=gated, bias=make(shape[-1]) if bias else None)

    call = staticmethod(activate)

    def definition(self, x, activation, gated, bias):
        return define_activation(x if bias is None else x + bias, activation, gated)


@pytest.mark.parametrize("activation", DEFINITIONS)
def test_nan_stays_nan_and_large_inputs_stay_finite(activation, device):
    nan, low, high = activate(torch.tensor([[math.nan, -1e4, 1e4]], device=device), activation)[0].tolist()
    assert math.isnan(nan)
    assert (low, high) == ((-1, 1) if activation == "tanh" else (0, 1e4))
