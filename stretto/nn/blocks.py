"""The blocks of a Transformer layer. Each is fused as far as its submodules are plain, and calls the others."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto.kernels.activation import activate
from stretto.nn.multihead import Masks, MultiheadAttention, Packed
from stretto.nn.residual import Branch, Stream, is_plain, is_plain_linear, is_plain_norm, rate

_ACTIVATIONS = (
    ("relu", F.relu, nn.ReLU),
    ("gelu", F.gelu, nn.GELU),
    ("silu", F.silu, nn.SiLU),
    ("tanh", torch.tanh, nn.Tanh),
)


def attend(
    layer: Any, stream: Stream, norm: nn.Module, dropout: nn.Dropout, masks: Masks | Packed,
    memory: Tensor | None = None,
) -> None:  # fmt: skip
    """Add the layer's attention to itself or, given one, to a `memory`."""
    method, attention = ("_sa_block", layer.self_attn) if memory is None else ("_mha_block", layer.multihead_attn)
    pre_norm, post_norm = (norm, None) if layer.norm_first else (None, norm)
    keys = stream.residual if memory is None else memory
    if isinstance(masks, Packed) or (
        _is_torchs(layer, method)
        and is_plain(attention, MultiheadAttention)
        and is_plain(dropout, nn.Dropout)
        and attention._takes(stream.residual, keys, keys, masks)
    ):
        x = stream.read(pre_norm, for_product=True)
        keys, out = x if memory is None else memory, attention.out_proj
        branch = Branch(F.linear(attention._attend(x, keys, keys, masks), out.weight), out.bias, rate(dropout))
    else:
        x = stream.read(pre_norm)
        inputs = (x,) if memory is None else (x, memory)
        if isinstance(layer, nn.TransformerEncoderLayer):  # torch's decoder layer hands its masks on as they came
            branch = Branch(layer._sa_block(x, *masks.additive(x.dtype)[:2], is_causal=masks.causal))
        else:
            branch = Branch(getattr(layer, method)(*inputs, *masks))
    stream.add(branch, post_norm)


def feed_forward(layer: Any, stream: Stream, norm: nn.Module, dropout: nn.Dropout) -> None:
    pre_norm, post_norm = (norm, None) if layer.norm_first else (None, norm)
    if not _is_torchs(layer, "_ff_block"):
        stream.add(Branch(layer._ff_block(stream.read(pre_norm))), post_norm)
        return
    plain = is_plain_linear(layer.linear1)
    x, activation = stream.read(pre_norm, for_product=plain), _activation_name(layer.activation)
    if activation is not None and is_plain(layer.dropout, nn.Dropout):
        x, bias = _linear(layer.linear1, x, plain)
        x = activate(x, activation, bias=bias, dropout=rate(layer.dropout))
    else:
        x = layer.dropout(layer.activation(layer.linear1(x)))
    if is_plain(dropout, nn.Dropout):
        stream.add(Branch(*_linear(layer.linear2, x, is_plain_linear(layer.linear2)), rate(dropout)), post_norm)
    else:
        stream.add(Branch(dropout(layer.linear2(x))), post_norm)


def takes_packed_rows(layer: Any) -> bool:
    """Whether an encoder layer's blocks call nothing that could tell packed rows from a padded batch."""
    return (
        _is_torchs(layer, "_sa_block")
        and _is_torchs(layer, "_ff_block")
        and is_plain(layer.self_attn, MultiheadAttention)
        and layer.self_attn._has_one_projection()
        and _activation_name(layer.activation) is not None
        and all(is_plain_linear(linear) for linear in (layer.linear1, layer.linear2))
        and all(is_plain_norm(norm) for norm in (layer.norm1, layer.norm2))
        and all(is_plain(dropout, nn.Dropout) for dropout in (layer.dropout, layer.dropout1, layer.dropout2))
    )


def _is_torchs(layer: nn.Module, method: str) -> bool:
    stock = nn.TransformerEncoderLayer if isinstance(layer, nn.TransformerEncoderLayer) else nn.TransformerDecoderLayer
    return getattr(type(layer), method) is getattr(stock, method) and method not in layer.__dict__


def _linear(linear: nn.Linear, x: Tensor, plain: bool) -> tuple[Tensor, Tensor | None]:
    """The product, and the bias that is still to add. The kernel that adds it also sums its gradient."""
    return (F.linear(x, linear.weight), linear.bias) if plain else (linear(x), None)


def _activation_name(activation: Any) -> str | None:
    for name, function, kind in _ACTIVATIONS:
        if activation is function:
            return name
        if is_plain(activation, kind):
            return "gelu_tanh" if kind is nn.GELU and activation.approximate == "tanh" else name
    return None
