"""Sampling in plain torch: among the tokens that the filters keep, the best score after Gumbel noise is added."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stretto.kernels.sampling.records import (
    FAILED,
    RESULT_WORDS,
    TOP_LOGPROBS,
    TOP_TOKENS,
    Histories,
    SamplerState,
    Settings,
)

UNIFORM_STEP = (1 - 2**-23) / 2**32  # a hair under 2**-32, so that no 32-bit word rounds up to a uniform of 1


def sample(
    logits: Tensor, settings: Tensor, state: SamplerState, histories: Histories | None, tentative: Tensor | None
) -> Tensor:
    results = np.zeros((len(logits), RESULT_WORDS), np.int32)
    rows = [Settings.unpack(words) for words in settings.tolist()]
    table = tentative if histories is None else histories.tokens
    guesses = [None if tentative is None else _pending(own, tentative) for own in rows]  # before any is overwritten
    for index, (row, own, result) in enumerate(zip(logits, rows, results, strict=True)):
        if own.beams and own.beam == 0:
            assert histories is not None
            beams = slice(index, index + own.beams)
            _advance_beams(logits[beams], rows[beams], state, histories, results[beams])
        if own.seat < 0 or own.beams:
            continue
        scores, logprobs = _adjust(row, own, state, histories, guesses[index]), row.log_softmax(0)
        if own.masked:
            bits = state.allowed[own.seat, :, None] >> torch.arange(32, dtype=torch.int32, device=row.device) & 1
            scores = scores.masked_fill(bits.flatten()[: len(row)] == 0, -math.inf)
        token = _choose(scores, own)
        if not (math.isfinite(scores[token]) and math.isfinite(logprobs[token])):
            result[0] = FAILED
            if tentative is None:
                state.last_tokens[own.seat] = 0
            continue
        result[0], result.view(np.float32)[1] = token, float(logprobs[token])
        if own.top_logprobs:
            best = logprobs.topk(own.top_logprobs)
            result[TOP_TOKENS:][: own.top_logprobs] = best.indices.tolist()
            result.view(np.float32)[TOP_LOGPROBS:][: own.top_logprobs] = best.values.tolist()
        if tentative is None:
            state.last_tokens[own.seat] = token
            if own.adjusted:
                state.counts[own.seat, token] += 2
        if table is not None:
            table[own.seat, own.prompt_length + own.draw] = token
    return torch.from_numpy(results).to(logits.device)


def gumbel_noise(settings: Settings, vocabulary: int) -> Tensor:
    """Noise that depends on the seed, the draw and the token alone, and so not on the batch or the device."""
    low, high, draw = np.array([[settings.seed_low], [settings.seed_high], [settings.draw]], np.int32).view(np.uint32)
    first_key = _mix(_mix(_mix(draw) ^ low) + high)
    second_key = _mix(_mix(first_key + low) ^ draw)
    words = _mix(_mix(np.arange(vocabulary, dtype=np.uint32) ^ first_key) + second_key)
    uniform = (torch.from_numpy(words.astype(np.float32)) + 0.5) * UNIFORM_STEP
    return -(-(-uniform).log1p()).log()


def _mix(x: NDArray[Any]) -> NDArray[Any]:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _pending(settings: Settings, tentative: Tensor) -> Tensor:
    end = settings.prompt_length + settings.draw
    return tentative[settings.seat, end - settings.pending : end].clone()


def _adjust(
    scores: Tensor, settings: Settings, state: SamplerState, histories: Histories | None, guesses: Tensor | None = None
) -> Tensor:
    if settings.forced >= 0:
        return torch.full_like(scores, -math.inf).index_fill_(0, scores.new_tensor(settings.forced).long(), 0)
    if settings.adjusted:
        counts, penalty = state.counts[settings.seat], settings.repetition_penalty
        if guesses is not None:
            counts = counts.index_add(0, guesses, torch.full_like(guesses, 2))
        generated, seen = counts >> 1, counts > 0
        scores = scores + state.bias[settings.seat]
        if histories is not None and (settings.beams or settings.ngram):
            history = histories.tokens[settings.seat, : settings.prompt_length + settings.draw]
            seen[history] = True
            if 0 < settings.ngram <= len(history):
                ngrams, ending = history.unfold(0, settings.ngram, 1), history[len(history) - settings.ngram + 1 :]
                scores[ngrams[(ngrams[:, :-1] == ending).all(1), -1]] = -math.inf
        if penalty != 1:
            scores = torch.where(seen, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
        if settings.frequency_penalty or settings.presence_penalty:
            scores = scores - settings.frequency_penalty * generated - settings.presence_penalty * (generated > 0)
    return scores.masked_fill(state.is_eos, -math.inf) if settings.draw < settings.min_draws else scores


def _advance_beams(
    logits: Tensor, rows: list[Settings], state: SamplerState, histories: Histories, results: NDArray[np.int32]
) -> None:
    """One step of one search. Beams that find no continuation get token 0, parent 0 and a score of -inf."""
    (beams, vocabulary), first, seats = logits.shape, rows[0], [row.seat for row in rows]
    logprobs = logits.log_softmax(1)
    adjusted = [_adjust(own, row, state, histories) for own, row in zip(logprobs, rows, strict=True)]
    scores = torch.stack(adjusted) + histories.scores[seats, None]
    failed = bool(logprobs[:, 0].isnan().any()) or not scores.max().isfinite()
    ends = state.is_eos & bool(first.ends_on_eos)
    for word, candidates in ((3, scores), (0, scores.masked_fill(ends, -math.inf))):
        best, index = (torch.full_like(scores, -math.inf) if failed else candidates).flatten().topk(beams)
        index = index.masked_fill(best == -math.inf, 0).int()
        tokens, parents = index % vocabulary, index // vocabulary
        results[:, word : word + 3] = torch.stack([tokens, best.view(torch.int32), parents], 1).cpu().numpy()
    if failed:
        results[:, 0] = FAILED

    state.last_tokens[seats], histories.scores[seats] = tokens, best
    length = first.prompt_length + first.draw
    places = first.prompt_length - 1 + (first.draw + 1) * beams + torch.arange(beams, device=logits.device)
    for table, newest in ((histories.tokens, tokens), (histories.places, places.int())):
        table[seats, : length + 1] = torch.cat([table[seats, :length][parents], newest[:, None]], 1)


def _choose(scores: Tensor, settings: Settings) -> int:
    """Filters apply in the order top-k, top-p, min-p. Tokens with equal scores stay or go together."""
    if settings.temperature == 0:
        return int(scores.max(0).indices)
    top = scores.max()
    floor = top + settings.temperature * (math.log(settings.min_p) if settings.min_p else -math.inf)
    kept = scores
    if 0 < settings.top_k < len(scores):
        kth = scores.topk(settings.top_k).values[-1]
        kept, floor = scores[~(scores < kth)], floor.maximum(kth)
    if settings.top_p < 1:
        ordered = kept.sort(descending=True).values
        mass = ((ordered - top) / settings.temperature).double().exp().cumsum(0)
        floor = floor.maximum(ordered[(mass < settings.top_p * mass[-1]).sum()])
    noisy = scores + settings.temperature * gumbel_noise(settings, len(scores)).to(scores.device)
    return int(noisy.masked_fill(scores < floor, -math.inf).max(0).indices)
