"""Turns the stock layers of a model into ours, by changing their class and nothing else."""

import functools
import sys
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

import stretto.nn
from stretto.nn import huggingface
from stretto.nn.recurrent import allow_compiling

Model = TypeVar("Model", bound=nn.Module)

# A subclass may have its own of these, since no forward depends on them.
_HARMLESS = {"reset_parameters", "_reset_parameters", "extra_repr", "generate_square_subsequent_mask"}
_NAMES_SHOWN = 3


def accelerate(model: Model, *, quiet: bool = False) -> Model:
    """Swap every layer that `stretto.nn` has a twin of, in place, and return the model.

    Each module stays the same object, with its Parameters, hooks and parametrisations. A transformers model also
    gets our attention. Unless `quiet`, what was swapped, and what was left and why, is written to stderr.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    outcomes: dict[str, list[str]] = defaultdict(list)
    for name, module in model.named_modules():
        outcome = _switch_attention(module) if huggingface.is_transformers_model(module) else _swap(module)
        if outcome is not None:
            outcomes[outcome].append(name or "(the model)")
    if not quiet:
        print(_report(outcomes), file=sys.stderr)
    return model


def _switch_attention(model: Any) -> str | None:
    if reason := huggingface.obstacle(model):
        return f"left the attention of {type(model).__name__}, since {reason}"
    before = model.config._attn_implementation
    huggingface.switch(model)
    return None if before == huggingface.NAME else f"switched the attention of {type(model).__name__} from {before}"


def _swap(module: nn.Module) -> str | None:
    kind = parametrize.type_before_parametrizations(module)
    stock = _stock_class(kind)
    if stock is None or isinstance(module, _twins()[stock]):
        return None
    if isinstance(module, LazyModuleMixin):
        return f"left {kind.__name__}, since it is lazy and has not run yet"
    if own := _own_names(module, kind, stock):
        return f"left {kind.__name__}, since it has its own {', '.join(own)}"
    swapped = _twin_of(kind)
    if kind is not type(module):  # a parametrised module has a class to itself, which holds its properties
        swapped = type(type(module).__name__, (swapped,), dict(vars(type(module))))
    module.__class__ = swapped
    if isinstance(module, nn.RNNBase):
        allow_compiling()
    return f"swapped {kind.__name__}"


@functools.cache
def _twins() -> dict[type, type[nn.Module]]:
    """Each of torch's classes that `stretto.nn` exports one of, with ours."""
    exported = {name: getattr(stretto.nn, name) for name in stretto.nn.__all__}
    return {getattr(torch.nn, name): twin for name, twin in exported.items() if isinstance(twin, type)}


def _stock_class(kind: type) -> Any:
    return next((base for base in kind.__mro__ if base in _twins()), None)


def _own_names(module: nn.Module, kind: type, stock: type) -> list[str]:
    """What the module or its subclass defines that our forward would skip, or would mistake for its own."""
    own = {*vars(module), *module._modules, *module._parameters, *module._buffers}
    own.update(*(vars(base) for base in kind.__mro__ if base not in stock.__mro__))
    ours = {name for base in _twins()[stock].__mro__ if base not in stock.__mro__ for name in vars(base)}
    layer_bases = stock.__mro__[: stock.__mro__.index(nn.Module)]
    methods = {name for base in layer_bases for name, value in vars(base).items() if callable(value)}
    return sorted(name for name in own & (ours | methods) - _HARMLESS if not name.startswith("__"))


@functools.cache
def _twin_of(kind: type) -> type[nn.Module]:
    """Our class or, for a user's subclass, one that puts ours between it and torch's."""
    if kind in _twins():
        return _twins()[kind]

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), module.__getstate__()  # pickle cannot find a generated class by its name

    namespace = {"__reduce_ex__": reduce, "__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind, _twins()[_stock_class(kind)]), namespace)


def _blank(kind: type) -> nn.Module:
    return object.__new__(_twin_of(kind))


def _report(outcomes: dict[str, list[str]]) -> str:
    lines = []
    for outcome, names in sorted(outcomes.items(), key=lambda item: item[0].startswith("left")):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"{outcome}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    return "\n".join(f"stretto.accelerate {line}" for line in lines or ["found nothing to swap"])
