import pytest
import torch

from stretto.kernels.backend import Path, record_paths
from stretto.kernels.linear import linear, reference
from tests.compare import assert_as_accurate
from tests.kernels.compiler import compile_launches
from tests.kernels.levels import Levels, Maker, copied
from tests.kernels.test_activation import define_activation
from tests.kernels.test_norm import define_norm, make_norm

GPT2_UP = dict(norm="layer", bias=True, activation="gelu_tanh")
LLAMA_UP = dict(norm="rms", activation="silu", gated=True)
EVERYTHING = dict(norm="layer", bias=True, activation="gelu", gated=True, residual=True)


class TestLinear(Levels):
    cases = {  # shapes are rows, inputs, outputs
        "vector": dict(shape=(1, 17, 65)),
        "vector-gpt2": dict(shape=(1, 768, 9), **GPT2_UP),
        "vector-everything": dict(shape=(2, 1025, 7), **EVERYTHING),
        "vector-strided": dict(shape=(2, 40, 5), residual=True, layout="transposed"),
        "vector-logits": dict(shape=(1, 64, 70), norm="rms", float_output=True),
        "sliced": dict(shape=(3, 17, 17), bias=True, residual=True, layout="sliced"),
        "sliced-everything": dict(shape=(9, 200, 15), **EVERYTHING),
        "sliced-logits": dict(shape=(16, 96, 16), norm="rms", float_output=True, layout="transposed"),
        "streamed": dict(shape=(15, 1025, 33), activation="relu", layout="sliced"),
        "streamed-everything": dict(shape=(4, 1100, 17), **EVERYTHING),
        "too-wide-for-registers": dict(shape=(1, 16385, 3), residual=True),
        "no-rows": dict(shape=(0, 17, 5), norm="rms"),
        "sliced-two-tiles": dict(shape=(17, 24, 9), **EVERYTHING),
        "streamed-64": dict(shape=(33, 24, 9), **EVERYTHING),
        "many-rows": dict(shape=(65, 24, 9), **EVERYTHING),
        "many-rows-gelu": dict(shape=(129, 72, 136), norm="layer", bias=True, activation="gelu"),
    }
    model_cases = {
        "gpt2-up": dict(shape=(1, 768, 3072), **GPT2_UP, overlap=True),
        "8b-up": dict(shape=(2, 4096, 14336), **LLAMA_UP, overlap=True),
        "8b-down": dict(shape=(1, 14336, 4096), residual=True, overlap=True),
        "gpt2-up-16": dict(shape=(16, 768, 3072), **GPT2_UP, overlap=True),
        "0.6b-up-4": dict(shape=(4, 1024, 3072), **LLAMA_UP, overlap=True),
        "gpt2-down-4": dict(shape=(4, 3072, 768), bias=True, residual=True, overlap=True),
        "1b-up-16": dict(shape=(16, 2048, 8192), **LLAMA_UP, overlap=True),
        "bart-up-64": dict(shape=(64, 1024, 4096), bias=True, activation="gelu", overlap=True),
        "bert-up-bulk": dict(shape=(4096, 768, 3072), bias=True, activation="gelu"),
        "gpt2-head-8": dict(shape=(8, 768, 50257), norm="layer", float_output=True, overlap=True),
    }

    def inputs(self, make, shape, norm=None, bias=False, residual=False, layout="dense", **flags):
        rows, inputs, outputs = shape
        weight_rows = outputs * (2 if flags.get("gated") else 1)
        return dict(
            x=make(rows, inputs, mean=1, layout=layout),
            weight=make(weight_rows, inputs, scale=inputs**-0.5, layout=layout),
            bias=make(weight_rows) if bias else None,
            norm=make_norm(make, inputs, norm),
            residual=make(rows, outputs, layout=layout) if residual else None,
            **flags,
        )

    call = staticmethod(linear)

    def definition(self, x, weight, bias, norm, residual, activation=None, gated=False, **_):
        y = (x if norm is None else define_norm(x, norm)) @ weight.T + (0 if bias is None else bias)
        y = y if activation is None else define_activation(y, activation, gated)
        return y + (0 if residual is None else residual)


@pytest.mark.parametrize("rows", [1, 4, 5, 40])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_cpu_products_match_the_reference(rows, threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    inputs = TestLinear().inputs(Maker(torch.float32), (rows, 70, 31), **EVERYTHING)
    exact = reference.linear(**copied(inputs, torch.float64))
    assert_as_accurate(linear(**inputs), reference.linear(**inputs), exact)


@pytest.mark.parametrize(("rows", "path"), [(64, Path.TRITON), (65, Path.CUBLAS)])
def test_few_rows_take_our_kernel(rows, path, device):
    with record_paths() as calls:
        linear(torch.ones(rows, 8, device=device), torch.ones(4, 8, device=device))
    assert calls == [("linear", path)]


def test_gelu_is_fused_into_a_large_product(device):
    x = torch.linspace(-12, 12, 2048, device=device).view(256, 8).half()
    weight = torch.eye(8, device=device).half()
    with record_paths() as calls:
        y = linear(x, weight, torch.zeros_like(weight[0]), activation="gelu")
    assert calls == [("linear", Path.TRITON)]
    assert_as_accurate(y, torch.nn.functional.gelu(x), torch.nn.functional.gelu(x.double()))


def test_logits_keep_what_16_bits_would_round_away(device):
    x, weight = (torch.tensor([values], dtype=torch.float16, device=device) for values in ([2048, 1], [1, 1]))
    for rows in (1, 4, 65) if device.type == "cuda" else (1, 4):
        assert linear(x.expand(rows, 2), weight, float_output=True).flatten().tolist() == [2049] * rows


@pytest.mark.parametrize("rows", [1, 4])
def test_fp32_is_not_rounded_to_tf32(rows, device):
    x = torch.full((rows, 32), 1 + 2**-12, device=device)
    assert torch.equal(linear(x, torch.eye(32, device=device)), x)


def call_with_tf32_allowed():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        linear(torch.empty(4, 64), torch.empty(16, 64))
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_compiles_to_tf32_where_torch_allows_it():
    (kernel,) = compile_launches(80, call_with_tf32_allowed)
    assert ".tf32" in kernel.ptx


@pytest.mark.parametrize("name", ["gpt2-up", "8b-up", "8b-down", "gpt2-up-16", "0.6b-up-4"])
def test_compiles_to_load_all_weights_before_the_wait(name):
    (kernel,) = compile_launches(90, TestLinear()._call_unfilled, name, torch.bfloat16)
    before, after = kernel.ptx.split("griddepcontrol.wait")
    assert "evict_first" in before
    assert "evict_first" not in after
