"""A speculative step's bookkeeping, a program a sequence. None overlaps: they write what others read early."""

import triton
import triton.language as tl

from stretto.kernels.sampling.kernel import ADJUSTED, DRAW, PENDING, PROMPT_LENGTH, RESULT_WORDS, SEAT, SETTINGS_WORDS
from stretto.kernels.speculation import reference

REJECTED, LONGEST_MATCH = tl.constexpr(reference.REJECTED), tl.constexpr(reference.LONGEST_MATCH)


@triton.jit
def after_best_match(TOKENS, length, TILE: tl.constexpr):
    """Where the latest of the longest earlier copies of the sequence's ending ends."""
    best = tl.zeros((TILE,), tl.int32)  # a match's size times `length`, plus its end: one maximum ranks by both
    for start in range(0, length, TILE):
        end = start + tl.arange(0, TILE)
        matches, rank = end < length, tl.where(end < length, end, 0)
        for back in tl.static_range(1, LONGEST_MATCH + 1):
            # No mask depends on an earlier load, so all of a tile's loads are in flight together.
            earlier = tl.load(TOKENS + end - back, (end >= back) & (end < length), -1)
            matches &= earlier == tl.load(TOKENS + tl.maximum(length - back, 0))
            rank += tl.where(matches, length, 0)
        best = tl.maximum(best, rank)
    return tl.max(best) % length


@triton.jit(do_not_specialize=["SETTINGS", "context", "guesses"])
def begin_kernel(
    SETTINGS, LAST_TOKENS, TOKENS, LENGTHS, context, guesses,
    LOOK_UP: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    SETTINGS += tl.program_id(0) * SETTINGS_WORDS
    seat = tl.load(SETTINGS + SEAT).to(tl.int64)
    if seat < 0:
        return
    TOKENS += seat * context
    length = tl.maximum(tl.load(SETTINGS + PROMPT_LENGTH) + tl.load(SETTINGS + DRAW), tl.load(LENGTHS + seat))
    tl.store(LENGTHS + seat, length)
    tl.store(TOKENS + length - 1, tl.load(LAST_TOKENS + seat))
    if LOOK_UP:
        tl.debug_barrier()  # every thread is about to read that token
        start, guess = after_best_match(TOKENS, length, TILE), tl.arange(0, BLOCK)
        tl.store(TOKENS + length + guess, tl.load(TOKENS + start + guess % (length - start)), guess < guesses)


@triton.jit(do_not_specialize=["SETTINGS", "context", "first", "run", "sampled"])
def lay_out_kernel(
    SETTINGS, TOKENS, LENGTHS, ROW_TOKENS, POSITIONS, KEY_LENGTHS, ROW_SETTINGS, context, first, run, sampled,
    BLOCK: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    sequence, row, word = tl.program_id(0), tl.arange(0, BLOCK)[:, None], tl.arange(0, WORDS)[None, :]
    SETTINGS += sequence * SETTINGS_WORDS
    seat = tl.load(SETTINGS + SEAT).to(tl.int64)
    words = tl.load(SETTINGS + word, word < SETTINGS_WORDS).broadcast_to(BLOCK, WORDS)
    token, position, end = row * 0, row * 0, 0
    if seat >= 0:
        length = tl.load(LENGTHS + seat)
        position, end = length - 1 + first + row, length - 1 + first + run
        token = tl.load(TOKENS + seat * context + position, row < run, 0)
        drawn = end - sampled + 1 + row  # the position of the token that each row chooses
        words = tl.where(word == DRAW, drawn - tl.load(SETTINGS + PROMPT_LENGTH), words)
        words = tl.where(word == PENDING, drawn - length, words)
    tl.store(ROW_TOKENS + sequence * run + row, token, row < run)
    tl.store(POSITIONS + sequence * run + row, position, row < run)
    tl.store(KEY_LENGTHS + sequence, end)
    at = ROW_SETTINGS + (sequence * sampled + row) * SETTINGS_WORDS + word
    tl.store(at, words, (row < sampled) & (word < SETTINGS_WORDS))


@triton.jit(do_not_specialize=["SETTINGS", "run"])
def accept_kernel(
    RESULTS, ROW_TOKENS, SETTINGS, LAST_TOKENS, COUNTS, LENGTHS, run, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    sequence, row = tl.program_id(0), tl.arange(0, BLOCK)
    SETTINGS += sequence * SETTINGS_WORDS
    seat = tl.load(SETTINGS + SEAT).to(tl.int64)
    if seat < 0:
        return
    RESULTS += (sequence * run + row) * RESULT_WORDS
    drawn = tl.load(RESULTS, row < run, 0)
    guessed = tl.load(ROW_TOKENS + sequence * run + row + 1, row + 1 < run, REJECTED)
    last = tl.min(tl.where(drawn != guessed, row, BLOCK))
    tl.store(RESULTS, REJECTED, (row > last) & (row < run))
    tl.store(LAST_TOKENS + seat, tl.max(tl.where(row == last, drawn, 0)))
    tl.atomic_add(LENGTHS + seat, last + 1, sem="relaxed")
    if tl.load(SETTINGS + ADJUSTED) != 0:
        tl.atomic_add(COUNTS + seat * VOCABULARY + drawn, 2, (row <= last) & (drawn >= 0), sem="relaxed")
