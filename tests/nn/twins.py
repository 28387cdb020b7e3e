"""Compares an accelerated copy of a stock module with the module itself, by outputs and every gradient."""

import contextlib
import copy
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from stretto.kernels.backend import Path, record_paths
from stretto.nn import accelerate
from tests.compare import assert_as_accurate


def randomized(module):
    """Biases start as 0, gains as 1 and a stack's layers as equals, any of which would hide a mix-up."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return module


def accelerated(module):
    return accelerate(copy.deepcopy(module), quiet=True)


def padding_mask(lengths, longest, device="cpu"):
    return torch.arange(longest, device=device) >= torch.tensor(lengths, device=device)[:, None]


def results(module, args, kwargs=None, dtype=None, context=contextlib.nullcontext):
    """The outputs, and the gradients of float `args` and of parameters. An argument given twice stays one tensor."""
    leaves = {}

    def leaf(x):
        return leaves.setdefault(id(x), x.detach().to(dtype or x.dtype).requires_grad_())

    args = tree_map_only(torch.Tensor, lambda x: leaf(x) if x.is_floating_point() else x, args)
    kwargs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if dtype and x.is_floating_point() else x, kwargs or {})
    with context():
        outputs = [y for y in tree_leaves(module(*args, **kwargs)) if y is not None]
    if not torch.is_grad_enabled():
        return outputs, []
    incoming = [(torch.arange(y.numel(), device=y.device) % 7 - 3).view(y.shape).to(y) for y in outputs]
    return outputs, torch.autograd.grad(outputs, [*leaves.values(), *module.parameters()], incoming)


def check(stock, *args, ours=None, context=contextlib.nullcontext, **kwargs):
    """Returns how often each op ran on our kernels."""
    with record_paths() as calls:
        got = results(accelerated(stock) if ours is None else ours, args, kwargs, context=context)
    expected = results(stock, args, kwargs, context=context)
    exact = results(copy.deepcopy(stock).double(), args, kwargs, torch.float64)
    for factor, *each in zip((2, 3), got, expected, exact, strict=True):
        for compared in zip(*each, strict=True):
            assert_as_accurate(*compared, factor)
    return Counter(op for op, path in calls if path is Path.TRITON)
