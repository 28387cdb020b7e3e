import functools
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stretto.nn import MultiheadAttention
from tests.nn.twins import accelerated, assert_same_error, check, padding_mask, randomized, results

WIDTH, HEADS, BATCH, QUERIES = 16, 2, 3, 5


def case(inputs, matrix=None, padding=None, batched=True, device="cpu", dtype=torch.float32, **options):
    """A stock layer, and the arguments of its forward up to `attn_mask`. Float masks get gradients too."""
    if inputs == "widths":
        options |= dict(kdim=6, vdim=10)
    stock = randomized(torch.nn.MultiheadAttention(WIDTH, HEADS, device=device, dtype=dtype, **options))
    keys, make = QUERIES if inputs == "self" else 7, functools.partial(torch.randn, device=device, dtype=dtype)

    def rows(length, width):
        return make(*((length,) if not batched else (BATCH, length)[:: 1 if stock.batch_first else -1]), width)

    def mask(kind, *shape):
        hidden = make(shape) > 0.3
        hidden[..., 1] = False
        return None if kind is None else hidden if "bool" in kind else make(shape).masked_fill(hidden, -torch.inf)

    query = rows(QUERIES, WIDTH)
    key = query if inputs == "self" else rows(keys, stock.kdim)
    value = key if inputs in ("self", "memory") else rows(keys, stock.vdim)
    heads = [HEADS * (BATCH if batched else 1)] if matrix and "3d" in matrix else []
    return stock, query, key, value, mask(padding, *[BATCH] * batched, keys), mask(matrix, *heads, QUERIES, keys)


CASES = {
    "self": dict(inputs="self"),
    "padded": dict(inputs="self", padding="bool", batch_first=True),
    "both-masks": dict(inputs="memory", matrix="bool", padding="bool", bias=False),
    "learned-masks": dict(inputs="separate", matrix="float-3d", padding="float", batch_first=True),
    "mixed-masks": dict(inputs="widths", matrix="float", padding="bool", add_bias_kv=True),
    "appended-keys": dict(inputs="self", matrix="bool-3d", padding="float", add_bias_kv=True, add_zero_attn=True),
    "unbatched": dict(inputs="self", matrix="bool-3d", padding="bool", batched=False, batch_first=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_match_torch(name, device):
    stock, *inputs, padding, matrix = case(**CASES[name], device=device, dtype=torch.float16)
    assert check(stock, *inputs, padding, False, matrix) == {"attention": 1}


@pytest.mark.parametrize(("name", "average"), [("padded", True), ("learned-masks", False)])
def test_weights_beside_the_kernels_match_torch(name, average, device):
    stock, *inputs, padding, matrix = case(**CASES[name], device=device)
    assert check(stock, *inputs, padding, True, matrix, average) == {"attention": 1}


@pytest.mark.parametrize("name", CASES)
def test_every_layout_and_kind_of_weights_matches_torch(name):
    for layout, weights, average in itertools.product(range(3), (False, True), (False, True)):
        options = CASES[name] | dict(batched=layout > 0, batch_first=layout > 1)
        stock, *inputs, padding, matrix = case(**options, dtype=torch.float64)
        args = (*inputs, padding, weights, matrix, average)
        torch.testing.assert_close(results(accelerated(stock), *args), results(stock, *args))


@pytest.mark.parametrize("padding", [None, "bool"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_the_causal_hint_is_trusted_only_where_torch_trusts_it(padding, need_weights):
    stock, *inputs, padding, matrix = case("memory", "bool", padding, add_bias_kv=True, dtype=torch.float64)
    args = (*inputs, padding, need_weights, matrix, True, True)
    torch.testing.assert_close(results(accelerated(stock), *args), results(stock, *args))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("need_weights", [False, True])
def test_a_query_with_no_key_gives_zero_and_no_gradient(need_weights, dropout, device):
    layer = MultiheadAttention(WIDTH, HEADS, dropout, bias=False, batch_first=True, device=device)
    x = torch.randn(2, 4, WIDTH, device=device)
    outputs, gradients = results(layer, x, x, x, padding_mask([0, 3], 4, device), need_weights)
    assert all(y[1].any() and not y[0].any() for y in (*outputs, gradients[0]))
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_dropped_weights_are_the_ones_that_made_the_output(device):
    layer, x = MultiheadAttention(WIDTH, 1, 0.5, bias=False, device=device), torch.randn(9, WIDTH, device=device)
    out, weights = layer(x, x, x)
    assert 0.3 < (weights == 0).float().mean() < 0.7
    torch.testing.assert_close(out, layer.out_proj(weights @ x @ layer.in_proj_weight[-WIDTH:].T))
    torch.testing.assert_close(layer.eval()(x, x, x)[1].sum(1), x.new_ones(9))


def test_no_tensor_has_a_matrix_for_each_head():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            self.size = max([self.size, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
            return result

    layer, x, padding = MultiheadAttention(8, 4), torch.randn(64, 2, 8), padding_mask([64, 9], 64)
    for matrix, most in ((None, 3 * x.numel()), (torch.eye(64, dtype=torch.bool), 2 * 64 * 64)):
        with Largest() as largest:
            layer(x, x, x, padding, False, matrix)
        assert largest.size == most


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)], ids=str)
def test_an_empty_input_gives_an_empty_output(shape, device):
    x = torch.randn(*shape, WIDTH, device=device)
    (out,), gradients = results(MultiheadAttention(WIDTH, HEADS, device=device), x, x, x, None, False)
    assert out.shape == x.shape
    assert not any(gradient.any() for gradient in gradients)


BAD = {
    "rank": dict(query=torch.ones(WIDTH)),
    "key-rank": dict(key=torch.ones(7, WIDTH)),
    "width": dict(query=torch.ones(QUERIES, BATCH, 8)),
    "values": dict(value=torch.ones(6, BATCH, WIDTH)),
    "batch": dict(query=torch.ones(QUERIES, 1, WIDTH)),
    "dtype": dict(query=torch.ones(QUERIES, BATCH, WIDTH, dtype=torch.float64)),
    "matrix": dict(attn_mask=torch.ones(1, 7)),
    "matrix-heads": dict(attn_mask=torch.ones(BATCH, QUERIES, 7)),
    "matrix-rank": dict(attn_mask=torch.ones(BATCH, HEADS, QUERIES, 7)),
    "matrix-dtype": dict(attn_mask=torch.ones(QUERIES, 7, dtype=torch.float64)),
    "padding": dict(key_padding_mask=torch.ones(7, BATCH)),
    "padding-dtype": dict(key_padding_mask=torch.ones(BATCH, 7, dtype=torch.int64)),
    "hint": dict(is_causal=True),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_raises_what_torch_raises(name):
    stock, query, key, value, *_ = case("separate")
    arguments = dict(query=query, key=key, value=value, need_weights=False) | BAD[name]
    assert_same_error(accelerated(stock), stock, **arguments)
