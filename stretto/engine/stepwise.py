"""Generation from a small language model, which needs no cache of pages: its state stands for all that it has read."""

import secrets
from typing import Any

import torch

from stretto.engine.generation import Completion
from stretto.engine.options import Options, check_number, resolve_options
from stretto.engine.prompts import PromptEncoder, split_inputs
from stretto.engine.requests import Output, Progress, Request, seed_of
from stretto.engine.sampler import FILLER, Sampler
from stretto.engine.scheduler import Chunk
from stretto.engine.transfer import upload
from stretto.errors import GenerationError, not_finite
from stretto.kernels.sampling import FAILED, sample
from stretto.models.checkpoint import Files
from stretto.models.small import Model

OPTIONS = (
    "max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "seed", "n",
    "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "no_repeat_ngram_size",
)  # fmt: skip
NO_LIMIT = 2**31  # on a prompt's length


def generate(model: Model, prompts: Any, *, eos_token_id: int | None = None, **options: Any) -> Any:
    """A `Completion` for a list of token ids, or `n` of them in a list. A list of prompts gives a list of those.

    `options` are those of the engine's that `OPTIONS` names. Dropout is off, whatever mode the model is in.
    """
    config = model.config
    if (config.head, config.problem, config.outputs) != ("next", "single_label", config.vocabulary):
        raise ValueError("Only a model whose 'next' head chooses a token of its own vocabulary can generate")
    for name in options.keys() - OPTIONS:
        raise ValueError(f"A small model has no generation option {name!r}. It takes {', '.join(OPTIONS)}")
    eos = [] if eos_token_id is None else [check_number("eos_token_id", eos_token_id, int, 0, config.vocabulary - 1)]
    prompts, is_batch = split_inputs(prompts)
    if any(isinstance(prompt, str) for prompt in prompts):
        raise TypeError("A small model has no tokenizer, so a prompt must be a list of token ids")
    checked = resolve_options({}, options, config.vocabulary)
    requests = [
        _request(list(tokens), checked, frozenset(eos), copy)
        for tokens in PromptEncoder(Files(), None, config.vocabulary, NO_LIMIT, False).encode_all(prompts, is_batch)
        for copy in range(checked.n)
    ]

    modes = {module: module.training for module in model.modules()}
    try:
        if running := [request for request in requests if not request.done]:
            _run(model.eval(), running)
    finally:
        for module, training in modes.items():
            module.training = training
    results: list[Any] = [
        Completion("", output.token_ids, output.finish_reason or "length", request.prompt_length)
        for request in requests
        for output in request.outputs
    ]
    if checked.n > 1:
        results = [results[start : start + checked.n] for start in range(0, len(results), checked.n)]
    return results if is_batch else results[0]


def _request(tokens: list[int], options: Options, eos_tokens: frozenset[int], copy: int) -> Request:
    """As in the engine, a given seed means the same for a prompt in a list as alone."""
    seed = seed_of(secrets.token_hex() if options.seed is None else f"{options.seed} {copy}")
    limit = len(tokens) + options.most_new_tokens(len(tokens))
    return Request(tokens, limit, options, [Output()], seed=seed, eos_tokens=eos_tokens, done=limit == len(tokens))


@torch.no_grad()
def _run(model: Model, requests: list[Request]) -> None:
    """Each request keeps one row of the batch, which idles once it is done."""
    device = model.device
    last_tokens = torch.zeros(len(requests), dtype=torch.int32, device=device)
    longest = max(request.limit for request in requests)
    sampler = Sampler(last_tokens, model.config.vocabulary, longest, requests[0].eos_tokens)
    histories = sampler.histories if requests[0].options.needs_history else None
    seats = [Progress([seat], [], [], length=0, computed=0, published=0) for seat in range(len(requests))]

    # A stream cannot skip padding, so each prompt is read alone, and only the states are joined.
    outputs, states = zip(*(model.step(torch.tensor([request.tokens])) for request in requests), strict=True)
    logits, state = torch.cat([each[:, -1] for each in outputs]), tuple(map(torch.cat, zip(*states, strict=True)))
    while True:
        settings = [
            FILLER if request.done else sampler.settings(Chunk(request, seat, 0, len(request.tokens), True))
            for request, seat in zip(requests, seats, strict=True)
        ]
        tokens = sample(logits, upload(settings, torch.int32, device), sampler.state, histories)[:, 0].tolist()
        for request, token in zip(requests, tokens, strict=True):
            if not request.done:
                if token == FAILED:
                    raise GenerationError(not_finite(len(request.tokens), model.dtype))
                request.accept(token)
        if all(request.done for request in requests):
            return
        logits, state = model.step(last_tokens[:, None], state)
        logits = logits[:, 0]
