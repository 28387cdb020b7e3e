"""Our attention inside transformers' models, through that library's own registries.

transformers is never imported here: whoever holds one of its models has done that.
"""

import functools
import inspect
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from stretto.nn.attention import scaled_dot_product_attention

NAME = "stretto"


def is_transformers_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def obstacle(model: Any) -> str | None:
    """Why this model must keep the attention that it has, if it must."""
    if not model._can_set_attn_implementation():
        return "it does not use transformers' attention registry"
    if getattr(model.config, "attn_logit_softcapping", None):
        return "it caps its scores"
    if not model._supports_sdpa:
        return "transformers does not run it on scaled_dot_product_attention"
    if getattr(model.config, "output_attentions", False):
        return "its config asks for the attention weights"
    if any(_asks_for_sdpa(kind.__module__) for kind in type(model).__mro__):
        return "its code treats sdpa's masks specially, by that name"
    return None


@functools.cache
def _asks_for_sdpa(module: str) -> bool:
    """Under another name such code would take our masks, which are sdpa's, for another kind, and say nothing."""
    source = inspect.getsource(sys.modules[module]) if module.startswith("transformers.models.") else ""
    return re.search(r'_attn_implementation (==|!=|in|not in) .*"sdpa"', source) is not None


def switch(model: Any) -> None:
    """Set this model's attention. A part that has a config of its own is a model too, and is judged by itself."""
    model._stretto_registration = _Registration()
    model.set_attn_implementation({"": NAME})


class _Registration:
    """Kept on the model, so that a process which unpickles it also learns the name that its config holds."""

    def __init__(self) -> None:
        library = sys.modules["transformers"]
        library.AttentionInterface.register(NAME, attention)
        library.AttentionMaskInterface.register(NAME, library.AttentionMaskInterface()["sdpa"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, ()


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, size] and gives [batch, length, heads, size]. Shared key heads are not repeated.

    A mask holds the whole pattern, windows too. transformers leaves it out only where nothing is hidden, or where
    the pattern is causal from the first key on.
    """
    for option in ("softcap", "s_aux"):
        if kwargs.get(option) is not None:
            raise ValueError(f"Stretto's attention has no `{option}`. Call set_attn_implementation('eager')")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask, causal = attention_mask, bool(causal and attention_mask is None and query.shape[2] > 1)
    if position_bias is not None:
        if causal:
            mask, causal = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(), False
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, position_bias, torch.finfo(position_bias.dtype).min)
        else:
            mask = position_bias if mask is None else position_bias + mask
    out = scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None
