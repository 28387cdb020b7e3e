"""What the sampler reads and writes. Records are rows of int32 words, so one copy moves a whole step's."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

MAX_TOP_LOGPROBS = 20
MAX_BEAMS = 16
FAILED = -1  # the token of a row whose logits hold NaN or +inf, or allow no token

# A result row: the token, its logprob, the likeliest tokens, and their logprobs.
TOP_TOKENS, TOP_LOGPROBS, RESULT_WORDS = 2, 2 + MAX_TOP_LOGPROBS, 2 + 2 * MAX_TOP_LOGPROBS
_SETTINGS, _BEAM_RESULT = struct.Struct("16i6f"), struct.Struct("ifiifi")


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


class Settings(NamedTuple):
    """How to choose one row's token."""

    seat: int  # the row's index in `SamplerState`, or -1 for a filler row, which changes no state
    draw: int = 0  # tokens generated so far; with the seed, this decides the noise
    forced: int = -1  # the only token allowed, if any
    seed_low: int = 0
    seed_high: int = 0
    top_k: int = 0  # 0 keeps every token
    top_logprobs: int = 0
    min_draws: int = 0  # end-of-sequence tokens are banned while `draw` is less
    adjusted: int = 0  # whether the seat's counts and bias are in use
    prompt_length: int = 0
    ngram: int = 0  # no run of this many tokens may repeat; needs `Histories`
    beams: int = 0  # how many consecutive rows this row's search has; 0 for none; needs `Histories`
    beam: int = 0  # this row's place among them
    ends_on_eos: int = 1  # whether such a token ends a beam
    masked: int = 0  # whether only the seat's allowed tokens may be chosen; not for beams
    pending: int = 0  # how many of the tokens before this one are guesses, which the seat's counts lack
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def pack(self) -> tuple[int, ...]:
        return struct.unpack(f"{len(self)}i", _SETTINGS.pack(*self))

    @classmethod
    def unpack(cls, words: Sequence[int]) -> "Settings":
        return cls(*_SETTINGS.unpack(struct.pack(f"{len(words)}i", *words)))


class SamplerState(NamedTuple):
    """What stays on the device between steps. A running request holds one seat."""

    last_tokens: Tensor  # int32 [seats]; always a valid id, so that the next step may embed it unseen
    counts: Tensor  # int32 [seats, vocabulary]: twice the times generated, plus one if in the prompt
    bias: Tensor  # fp32 [seats, vocabulary]
    allowed: Tensor  # int32 [seats, mask_words(vocabulary)]: token t is bit t % 32 of word t // 32
    is_eos: Tensor  # bool [vocabulary]


class Histories(NamedTuple):
    """More state for each seat, which only n-gram bans and beams need."""

    tokens: Tensor  # int32 [seats, context]: the whole sequence
    places: Tensor  # int32 [seats, context]: a beam's lineage in the cache. Its last prompt token is already its own
    marks: Tensor  # int32 [seats, vocabulary]: the kernels' scratch, zeroed when a seat is taken
    scores: Tensor  # fp32 [seats]: a beam's sum of logprobs; at the start, 0 for the first and -inf for the others


class BeamResult(NamedTuple):
    """Row i of a search: the continuation that beam i now is, and the i-th best of all, which may be one that ends."""

    token: int
    score: float
    parent: int
    best_token: int
    best_score: float
    best_parent: int

    @classmethod
    def unpack(cls, words: NDArray[np.int32]) -> "BeamResult":
        return cls(*_BEAM_RESULT.unpack_from(words.data))


class Result(NamedTuple):
    """Logprobs are the model's own: they come before penalties, bias, temperature and filters."""

    token: int
    logprob: float
    top_logprobs: dict[int, float]  # likeliest first

    @classmethod
    def unpack(cls, words: NDArray[np.int32], top_logprobs: int) -> "Result":
        floats = words.view(np.float32)
        tokens = words[TOP_TOKENS : TOP_TOKENS + top_logprobs].tolist()
        logprobs = floats[TOP_LOGPROBS : TOP_LOGPROBS + top_logprobs].tolist()
        return cls(int(words[0]), float(floats[1]), dict(zip(tokens, logprobs, strict=True)))
