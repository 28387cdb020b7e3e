"""Chooses an engine's limits from the model, the device and what the user asked for."""

import torch

from stretto.engine.limits import Limits
from stretto.engine.options import check_number
from stretto.models.cache import bytes_per_token
from stretto.models.devices import check_fits, free_memory
from stretto.models.transformer import Transformer

CPU_CACHE_BYTES = 2 << 30  # finished prompts stay cached, so on a CPU the whole of it ends up resident


def encoding_tokens(device: torch.device, max_step_tokens: int | None) -> int:
    """Tokens in one batch of an encoding task: enough to hide a GPU's launches, or to stay in a CPU's cache."""
    if max_step_tokens is None:
        return 32768 if device.type == "cuda" else 1024
    return check_number("max_step_tokens", max_step_tokens, int, 1)


def choose_limits(
    model: Transformer,
    draft: Transformer | None,
    max_context: int | None,
    max_batch_size: int | None,
    max_step_tokens: int | None,
    cache_tokens: int | None,
    page_size: int,
) -> Limits:
    device = model.device
    if device.type == "cpu":
        batch_size, step_tokens = 32, 1024
    elif torch.cuda.get_device_properties(device).total_memory < 32 << 30:
        batch_size, step_tokens = 64, 2048
    else:
        batch_size, step_tokens = 256, 8192
    context = max_context or model.spec.body.context
    if max_batch_size is not None:
        batch_size = check_number("max_batch_size", max_batch_size, int, 1)
    if max_step_tokens is not None:
        step_tokens = check_number("max_step_tokens", max_step_tokens, int, 1)
    if check_number("page_size", page_size, int, 1).bit_count() != 1:
        raise ValueError(f"page_size must be a power of two, not {page_size}")

    sides = 1 if model.encoder is None else 2  # a source takes as much room as the output
    page_bytes = page_size * sum(bytes_per_token(each.spec.body, each.dtype) for each in (model, draft) if each)
    context_pages = sides * -(-context // page_size)
    if cache_tokens is not None:
        pages = max(-(-check_number("cache_tokens", cache_tokens, int, 2) // page_size), sides)
    else:
        # What a full batch can use, up to half of the free memory; more only so that one whole context fits.
        free = free_memory(device)
        usual = free // 2 if device.type == "cuda" else min(free // 2, CPU_CACHE_BYTES)
        pages = min(batch_size * context_pages, usual // page_bytes)
        pages = max(pages, min(context_pages, free * 3 // 4 // page_bytes), sides)
    check_fits(f"A KV cache of {pages * page_size} tokens", pages * page_bytes, device, "Lower cache_tokens")
    if max_context is not None and pages < context_pages:
        raise ValueError(f"max_context is {max_context}, but the KV cache holds {pages * page_size} tokens")
    return Limits(min(context, pages // sides * page_size), batch_size, step_tokens, pages, page_size)
