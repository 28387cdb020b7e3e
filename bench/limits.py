"""The least seconds in which this device could do a model's work."""

from collections.abc import Sequence
from typing import Any

from bench.harness import limit
from stretto.models.cache import bytes_per_token


def encoding_limit(model: Any, lengths: Sequence[int]) -> float:
    """For inputs of these lengths through the layers that read them."""
    weights, scores = _weights(model.reader), sum(length**2 for length in lengths)
    flops = 2 * (weights * sum(lengths) + scores * _score_cost(model.reader))
    return limit(model.dtype, weights * model.dtype.itemsize, flops)


def passes_limit(model: Any, passes: int, tokens: int, sampled: int, keys_read: int, keys_scored: int) -> float:
    """For `passes` reads of a decoder's weights, `tokens` through its body and `sampled` through its head."""
    spec = model.spec.body
    body, head = _weights(model.body), model.spec.vocabulary * spec.width
    if model.encoder is not None:  # the source's keys and values are projected once, and not at each step
        body -= _score_cost(model.body) * spec.width
    moved = passes * (body + head) * model.dtype.itemsize + keys_read * bytes_per_token(spec, model.dtype)
    return limit(model.dtype, moved, flops=2 * (tokens * body + sampled * head + keys_scored * _score_cost(model.body)))


def generation_limit(
    model: Any, prompts: Sequence[int], outputs: Sequence[int], at_once: int | None = None, beams: int = 1
) -> float:
    """For prompts and outputs of these lengths, with `at_once` of them running together, or else all."""
    if model.encoder is None:  # the prefill gives the first token
        reading = passes_limit(model, 1, sum(prompts), len(prompts), 0, sum(length**2 // 2 for length in prompts))
        outputs = [new - 1 for new in outputs]
    else:
        reading = encoding_limit(model, prompts)
    steps, tokens = max(*outputs, sum(outputs) // (at_once or len(outputs))), beams * sum(outputs)
    keys = sum(new * (prompt + new // 2) for prompt, new in zip(prompts, outputs, strict=True))
    return reading + passes_limit(model, steps, tokens, tokens, keys, beams * keys)


def chat_limit(model: Any, turns: int, length: int, new_tokens: int) -> float:
    """For one conversation, leaving out the attention to its earlier turns."""
    return turns * generation_limit(model, [length], [new_tokens])


def _weights(stack: Any) -> int:
    return sum(weight.numel() for weight in stack.blocks.parameters())


def _score_cost(stack: Any) -> int:
    """The multiply-adds of one query with one key and its value, over all layers."""
    return 2 * len(stack.spec.layers) * stack.spec.heads * stack.spec.head_size
