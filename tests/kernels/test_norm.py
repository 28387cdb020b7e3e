import pytest
import torch

from stretto.kernels.norm import Norm, add_and_normalize, normalize
from tests.kernels.levels import Levels


def make_norm(make, width, kind):
    gain, bias = make(width, mean=1, scale=0.2), make(width, scale=0.2)
    return {
        None: None,
        "layer": Norm(gain, bias, 1e-5, True),
        "rms": Norm(gain, None, 1e-6, False),
        "bare": Norm(None, None, 1e-5, True),
    }[kind]


def define_norm(x, norm):
    x = x - x.mean(-1, keepdim=True) if norm.centered else x
    x = x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    return x * (1 if norm.gain is None else norm.gain) + (0 if norm.bias is None else norm.bias)


class TestNorm(Levels):
    cases = {
        "width-17": dict(shape=(33, 17)),
        "width-768": dict(shape=(2, 3, 768), residual=True),
        "width-1025": dict(shape=(3, 1025), kind="rms"),
        "width-1": dict(shape=(3, 1), kind="rms"),
        "no-rows": dict(shape=(0, 17), residual=True),
        "no-parameters": dict(shape=(16, 17), kind="bare"),
        "sliced": dict(shape=(15, 17), kind="rms", residual=True, layout="sliced"),
        "transposed": dict(shape=(17, 17), residual=True, layout="transposed"),
    }
    model_cases = {
        "gpt2": dict(shape=(512, 768), residual=True),
        "8b": dict(shape=(16, 4096), kind="rms", overlap=True),
        "widest": dict(shape=(2, 32768), kind="rms"),
    }

    def inputs(self, make, shape, kind="layer", residual=False, layout="dense", overlap=False):
        x = make(*shape, mean=3, layout=layout)  # a mean of 0 would hide unmasked lanes
        residual = make(*shape, layout=layout) if residual else None
        return dict(x=x, residual=residual, norm=make_norm(make, shape[-1], kind), overlap=overlap)

    def call(self, x, residual, norm, overlap):
        return normalize(x, norm, overlap=overlap) if residual is None else add_and_normalize(x, residual, norm)

    def definition(self, x, residual, norm, overlap):
        return define_norm(x, norm) if residual is None else (define_norm(x + residual, norm), x + residual)


def test_a_row_of_three(device):
    y = normalize(torch.tensor([[10.0, 11, 12]], device=device), Norm(None, None, 1e-5, True))
    assert y[0].tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)


def test_a_gain_of_the_wrong_width_is_refused(device):
    with pytest.raises(RuntimeError, match=r"gain of shape \[4\], but got \[3\]"):
        normalize(torch.ones(2, 4, device=device), Norm(torch.ones(3, device=device), None, 1e-5, True))
