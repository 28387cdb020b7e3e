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
}


def define_activation(x, activation, gated):
    gate, value = x.chunk(2, 1) if gated else (x, 1)
    return DEFINITIONS[activation](gate) * value


class TestActivation(Levels):
    cases = {
        "relu": dict(shape=(3, 1023), activation="relu"),
        "gelu": dict(shape=(2, 1024), activation="gelu", layout="transposed"),
        "gelu-tanh": dict(shape=(2, 1025), activation="gelu_tanh", layout="sliced"),
        "gated": dict(shape=(3, 34), activation="silu", gated=True),
        "no-rows": dict(shape=(0, 34), activation="silu", gated=True),
    }
    model_cases = {"1b": dict(shape=(64, 16384), activation="silu", gated=True)}

    def inputs(self, make, shape, activation, gated=False, layout="dense"):
        return dict(x=make(*shape, scale=3, layout=layout), activation=activation, gated=gated)

    call = staticmethod(activate)
    definition = staticmethod(define_activation)


@pytest.mark.parametrize("activation", DEFINITIONS)
def test_nan_stays_nan_and_large_inputs_stay_finite(activation, device):
    nan, low, high = activate(torch.tensor([[math.nan, -1e4, 1e4]], device=device), activation)[0].tolist()
    assert math.isnan(nan)
    assert (low, high) == (0, 1e4)
