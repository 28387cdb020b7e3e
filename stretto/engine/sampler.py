"""Keeps each running request's sampling settings, token counts and bias in its seat."""

from collections.abc import Collection

import torch
from torch import Tensor

from stretto.engine.requests import Progress, Request
from stretto.engine.scheduler import Chunk
from stretto.kernels.sampling import SamplerState, Settings

FILLER = Settings(seat=-1).pack()
GREEDY_BELOW = 1e-10  # a lower temperature moves no fp32 logit, and the kernels divide by it


class Sampler:
    def __init__(self, last_tokens: Tensor, vocabulary: int, eos_tokens: Collection[int]) -> None:
        seats, device = len(last_tokens), last_tokens.device
        is_eos = torch.zeros(vocabulary, dtype=torch.bool, device=device)
        is_eos[[token for token in eos_tokens if 0 <= token < vocabulary]] = True
        counts = torch.empty(seats, vocabulary, dtype=torch.int32, device=device)
        self.state = SamplerState(last_tokens, counts, torch.empty_like(counts, dtype=torch.float32), is_eos)
        self._seated: dict[int, tuple[Progress, tuple[int, ...]]] = {}

    def settings(self, chunk: Chunk) -> tuple[int, ...]:
        """The packed `Settings` for a chunk's next token. A request's first call fills its seat."""
        seat = chunk.progress.seat
        holder, words = self._seated.get(seat, (None, ()))
        if holder is not chunk.progress:
            words = self._seat(chunk.request, seat).pack()[2:]  # all but the seat and the draw
            self._seated[seat] = chunk.progress, words
        return seat, chunk.end - chunk.request.prompt_length, *words

    def _seat(self, request: Request, seat: int) -> Settings:
        options, (_, counts, bias, is_eos) = request.options, self.state
        penalties = (options.repetition_penalty, options.presence_penalty, options.frequency_penalty)
        adjusted = bool(options.logit_bias) or penalties != (1, 0, 0)
        if adjusted:
            tokens = self._upload(request.tokens, torch.int64)
            prompt, generated = tokens[: request.prompt_length], tokens[request.prompt_length :]
            counts[seat].zero_().index_fill_(0, prompt, 1)
            counts[seat].index_add_(0, generated, torch.full_like(generated, 2, dtype=torch.int32))
            biased, amounts = list(options.logit_bias), list(options.logit_bias.values())
            bias[seat].zero_().index_copy_(0, self._upload(biased, torch.int64), self._upload(amounts, torch.float32))
        samples = options.do_sample and options.temperature >= GREEDY_BELOW
        return Settings(
            seat,
            seed_low=request.seed % 2**32 - 2**31,
            seed_high=request.seed // 2**32 - 2**31,
            top_k=options.top_k if options.top_k < len(is_eos) else 0,
            top_logprobs=min(options.logprobs or 0, len(is_eos)),
            min_draws=min(options.fewest_new_tokens(request.prompt_length), request.limit),
            adjusted=adjusted,
            temperature=options.temperature if samples else 0.0,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
        )

    def _upload(self, values: list[int] | list[float], dtype: torch.dtype) -> Tensor:
        device = self.state.counts.device
        host = torch.tensor(values, dtype=dtype, device="cpu")
        return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
