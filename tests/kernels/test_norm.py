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
    trains = True
    cases = {
        "width-17": dict(shape=(33, 17)),
        "width-768": dict(shape=(1, 3, 768), residual=True, bias=True),
        "width-1025": dict(shape=(3, 1025), kind="rms"),
        "no-rows": dict(shape=(0, 17)),
        "no-parameters": dict(shape=(16, 17), kind="bare", residual=True, post_norm=True, layout="transposed"),
        "sliced": dict(shape=(15, 5), kind="rms", residual=True, layout="sliced"),
        "split": dict(shape=(2, 16385), residual=True, bias=True),
    }
    model_cases = {
        "gpt2": dict(shape=(4099, 768)),
        "8b": dict(shape=(1025, 4096), kind="rms", residual=True),
        "widest": dict(shape=(2, 32768), kind="rms"),
    }

    def inputs(self, make, shape, kind="layer", residual=False, bias=False, layout="dense", **options):
        x = make(*shape, mean=3, layout=layout)  # a mean of 0 would hide unmasked lanes
        if residual:
            options.update(residual=make(*shape, layout=layout), bias=make(shape[-1]) if bias else None)
        return dict(x=x, norm=make_norm(make, shape[-1], kind), **options)

    def call(self, **inputs):
        return (add_and_normalize if "residual" in inputs else normalize)(**inputs)

    def definition(self, x, norm, residual=None, bias=None, post_norm=False):
        if residual is None:
            return define_norm(x, norm)
        total = x + residual + (0 if bias is None else bias)
        return define_norm(total, norm), define_norm(total, norm) if post_norm else total


def test_a_row_of_three(device):
    y = normalize(torch.tensor([[10.0, 11, 12]], device=device), Norm(None, None, 1e-5, True))
    assert y[0].tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)


def test_a_gain_of_the_wrong_width_is_refused(device):
    with pytest.raises(RuntimeError, match=r"gain of shape \[4\], but got \[3\]"):
        normalize(torch.ones(2, 4, device=device), Norm(torch.ones(3, device=device), None, 1e-5, True))
