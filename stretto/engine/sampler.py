"""Keeps each running sequence's sampling settings, token counts, bias and history in its seat."""

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from stretto.engine.requests import Progress, Request
from stretto.engine.scheduler import Chunk
from stretto.engine.transfer import upload
from stretto.kernels.sampling import Histories, SamplerState, Settings, mask_words, sample

FILLER = Settings(seat=-1).pack()
GREEDY_BELOW = 1e-10  # a lower temperature moves no fp32 logit, and the kernels divide by it


class Sampler:
    def __init__(self, last_tokens: Tensor, vocabulary: int, context: int, eos_tokens: Collection[int]) -> None:
        self._device, self._context = last_tokens.device, context
        is_eos = torch.zeros(vocabulary, dtype=torch.bool, device=self._device)
        is_eos[[token for token in eos_tokens if 0 <= token < vocabulary]] = True
        counts = torch.empty(len(last_tokens), vocabulary, dtype=torch.int32, device=self._device)
        bias, allowed = (
            torch.empty_like(counts, dtype=torch.float32),
            counts.new_empty(len(counts), mask_words(vocabulary)),
        )
        self.state = SamplerState(last_tokens, counts, bias, allowed, is_eos)
        self._new_masks: dict[int, bytes] = {}
        self._seated: dict[int, tuple[Progress, tuple[int, ...]]] = {}

    @functools.cached_property
    def histories(self) -> Histories:
        """Allocated when a request first needs them."""
        with torch.inference_mode(False):
            marks = torch.zeros_like(self.state.counts)
            tokens, places = marks.new_empty(2, len(marks), self._context)
            return Histories(tokens, places, marks, marks.new_empty(len(marks), dtype=torch.float32))

    def settings(self, chunk: Chunk) -> tuple[int, ...]:
        """The packed `Settings` for a chunk's next token. A sequence's first call fills its seat."""
        request, seat = chunk.request, chunk.progress.seats[chunk.beam]
        holder, words = self._seated.get(seat, (None, ()))
        if holder is not chunk.progress:
            words = self._seat(request, seat, chunk.beam).pack()[3:]  # those that stay the same from step to step
            self._seated[seat] = chunk.progress, words
        if request.grammar is not None:
            self._new_masks[seat] = request.grammar.mask.result()
        forced = request.forced_token(chunk.end)
        return seat, chunk.end - request.prompt_length, -1 if forced is None else forced, *words

    def upload_masks(self) -> None:
        """Send, in one copy, the grammars' masks for the rows whose settings have been taken."""
        if self._new_masks:
            masks, self._new_masks, allowed = self._new_masks, {}, self.state.allowed
            words = np.stack([np.frombuffer(mask, np.int32, allowed.shape[1]) for mask in masks.values()])
            seats = upload(list(masks), torch.int64, self._device)
            allowed.index_copy_(0, seats, upload(words, torch.int32, self._device))

    def score(self, logits: Tensor, tokens: Sequence[int], top_logprobs: int) -> Tensor:
        """The `Result`s that sampling would give had it drawn these tokens. No seat changes."""
        rows = [Settings(seat=0, forced=token, top_logprobs=top_logprobs).pack() for token in tokens]
        spare = self.state._replace(last_tokens=torch.empty_like(self.state.last_tokens))
        return sample(logits, upload(rows, torch.int32, self._device), spare)

    def _seat(self, request: Request, seat: int, beam: int) -> Settings:
        options, vocabulary = request.options, len(self.state.is_eos)
        penalties = (options.repetition_penalty, options.presence_penalty, options.frequency_penalty)
        adjusted = bool(options.logit_bias) or penalties != (1, 0, 0) or options.needs_history
        if adjusted:
            self._fill(request, seat, beam)
        samples = options.do_sample and options.temperature >= GREEDY_BELOW
        return Settings(
            seat,
            seed_low=request.seed % 2**32 - 2**31,
            seed_high=request.seed // 2**32 - 2**31,
            top_k=options.top_k if options.top_k < vocabulary else 0,
            top_logprobs=min(options.logprobs or 0, vocabulary),
            min_draws=min(options.fewest_new_tokens(request.prompt_length), request.limit),
            adjusted=adjusted,
            prompt_length=request.prompt_length,
            ngram=min(options.no_repeat_ngram_size, request.limit + 1),
            beams=options.num_beams if options.num_beams > 1 else 0,
            beam=beam,
            ends_on_eos=not options.ignore_eos,
            masked=request.grammar is not None,
            temperature=options.temperature if samples else 0.0,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
        )

    def _fill(self, request: Request, seat: int, beam: int) -> None:
        options, counts, bias = request.options, self.state.counts[seat], self.state.bias[seat]
        tokens = upload(request.tokens, torch.int64, self._device)
        prompt, generated = tokens[: request.prompt_length], tokens[request.prompt_length :]
        counts.zero_().index_fill_(0, prompt, 1)
        if len(generated):
            counts.index_add_(0, generated, torch.full_like(generated, 2, dtype=torch.int32))
        bias.zero_()
        if options.logit_bias:
            biased = upload(list(options.logit_bias), torch.int64, self._device)
            bias.index_copy_(0, biased, upload(list(options.logit_bias.values()), torch.float32, self._device))
        if self.keeps_histories or options.needs_history:
            self.histories.marks[seat].zero_()
        if options.needs_history:
            self.histories.tokens[seat, : len(tokens)] = tokens
        if options.num_beams > 1:
            places = [*range(len(tokens) - 1), len(tokens) - 1 + beam]
            self.histories.places[seat, : len(tokens)] = upload(places, torch.int32, self._device)
            self.histories.scores[seat].fill_(-math.inf if beam else 0)  # or the first step would find each token twice

    @property
    def keeps_histories(self) -> bool:
        return "histories" in vars(self)
