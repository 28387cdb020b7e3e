"""The bookkeeping of a speculative step, in plain torch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stretto.kernels.sampling.records import FAILED, SamplerState, Settings

REJECTED = -2  # the token of a row that follows a wrong guess
LONGEST_MATCH = 16  # tokens; matches this long count as equally good


class Transcripts(NamedTuple):
    """Each seat's sequence. The device keeps them, because the host learns a step late how many guesses were right."""

    tokens: Tensor  # int32 [seats, context]: the sequence and then its guesses; valid ids throughout
    lengths: Tensor  # int32 [seats]: without the guesses


class Rows(NamedTuple):
    """The inputs of one forward pass and of its sampling. Filler has token 0, position 0 and length 0."""

    tokens: Tensor  # int32 [sequences * run]
    positions: Tensor  # int32 [sequences * run]
    lengths: Tensor  # int32 [sequences]: up to and with the last of these tokens
    settings: Tensor  # int32 [sequences * sampled, words]


def begin(settings: Tensor, last_tokens: Tensor, transcripts: Transcripts, guesses: int) -> None:
    for _, own in _seated(settings):
        length = max(own.prompt_length + own.draw, int(transcripts.lengths[own.seat]))
        tokens = transcripts.tokens[own.seat]
        transcripts.lengths[own.seat], tokens[length - 1] = length, last_tokens[own.seat]
        if guesses:
            start = _after_best_match(tokens[:length])
            tokens[length : length + guesses] = tokens[[start + index % (length - start) for index in range(guesses)]]


def lay_out(settings: Tensor, transcripts: Transcripts, first: int, run: int, sampled: int) -> Rows:
    tokens, positions = settings.new_zeros(2, len(settings), run)
    lengths, rows = settings.new_zeros(len(settings)), settings.repeat_interleave(sampled, 0)
    for index, own in _seated(settings):
        length = int(transcripts.lengths[own.seat])
        start, end = length - 1 + first, length - 1 + first + run
        tokens[index], lengths[index] = transcripts.tokens[own.seat, start:end], end
        positions[index] = torch.arange(start, end)
        drawn = range(end - sampled + 1, end + 1)  # the positions of the tokens that these rows choose
        words = [own._replace(draw=at - own.prompt_length, pending=at - length).pack() for at in drawn]
        rows[index * sampled : (index + 1) * sampled] = torch.tensor(words)
    return Rows(tokens.flatten(), positions.flatten(), lengths, rows)


def accept(results: Tensor, tokens: Tensor, settings: Tensor, state: SamplerState, transcripts: Transcripts) -> None:
    run = len(tokens) // len(settings)
    for index, own in _seated(settings):
        rows = slice(index * run, (index + 1) * run)
        drawn, guessed = results[rows, 0].tolist(), tokens[rows].tolist()[1:]
        count = 1 + next((row for row, guess in enumerate(guessed) if guess != drawn[row]), run - 1)
        results[rows][count:, 0] = REJECTED
        transcripts.lengths[own.seat] += count
        state.last_tokens[own.seat] = max(drawn[count - 1], 0)
        for token in drawn[:count]:
            if own.adjusted and token != FAILED:
                state.counts[own.seat, token] += 2


def _seated(settings: Tensor) -> Iterator[tuple[int, Settings]]:
    return ((index, own) for index, own in enumerate(map(Settings.unpack, settings.tolist())) if own.seat >= 0)


def _after_best_match(sequence: Tensor) -> int:
    """Where the latest of the longest earlier copies of the sequence's ending ends."""
    tokens = sequence.numpy(force=True)
    ends = np.arange(len(tokens))
    for back in range(1, min(LONGEST_MATCH, len(tokens)) + 1):
        longer = ends[(ends >= back) & (tokens[ends - back] == tokens[-back])]
        if not len(longer):
            break
        ends = longer
    return int(ends[-1])
