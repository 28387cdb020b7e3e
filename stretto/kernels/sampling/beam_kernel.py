# mypy: ignore-errors
"""What needs a sequence's history: n-gram bans, and a step of beam search. A request's beams are consecutive rows."""

import triton
import triton.language as tl

from stretto.kernels.overlap import start_next_kernel, wait_for_inputs
from stretto.kernels.sampling import records
from stretto.kernels.sampling.kernel import (
    BEAM,
    BEAMS,
    BEST_NOISY,
    DRAW,
    ENDS_ON_EOS,
    FAILED,
    INF,
    NGRAM,
    PROMPT_LENGTH,
    REPETITION_PENALTY,
    RESULT_WORDS,
    SEAT,
    SETTINGS_WORDS,
    SUMMARY_WORDS,
    adjust,
    load_float,
    load_normalizer,
    seen_mark,
)  # fmt: skip

MAX_BEAMS = tl.constexpr(records.MAX_BEAMS)


@triton.jit(do_not_specialize=["SETTINGS", "context"])
def mark_kernel(SETTINGS, HISTORY, MARKS, context, VOCABULARY: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    """Mark the tokens that a beam has seen, and those that would repeat an n-gram. Marks grow, and are not cleared."""
    start_next_kernel(OVERLAP)
    SETTINGS += tl.program_id(0).to(tl.int64) * SETTINGS_WORDS
    wait_for_inputs(OVERLAP)
    seat, ngram = tl.load(SETTINGS + SEAT).to(tl.int64), tl.load(SETTINGS + NGRAM)
    length = tl.load(SETTINGS + PROMPT_LENGTH) + tl.load(SETTINGS + DRAW)
    HISTORY += seat * context
    MARKS += seat * VOCABULARY
    if (tl.load(SETTINGS + BEAMS) > 0) & (load_float(SETTINGS + REPETITION_PENALTY) != 1):
        for start in range(0, length, TILE):
            at = start + tl.arange(0, TILE)
            tl.atomic_max(
                MARKS + tl.load(HISTORY + at, at < length, 0), seen_mark(SETTINGS), at < length, sem="relaxed"
            )
    if ngram > 0:
        for start in range(ngram - 1, length, TILE):
            at = start + tl.arange(0, TILE)
            repeats = at < length  # whether the tokens before `at` are those that the sequence ends with
            for back in range(1, ngram):
                repeats &= tl.load(HISTORY + at - back, at < length, 0) == tl.load(HISTORY + length - back)
            tl.atomic_max(MARKS + tl.load(HISTORY + at, repeats, 0), seen_mark(SETTINGS) + 1, repeats, sem="relaxed")


@triton.jit(do_not_specialize=["SETTINGS"])
def beam_score_kernel(
    LOGITS, SETTINGS, COUNTS, BIAS, IS_EOS, MARKS, BEAM_SCORES, SCORES, SUMMARIES, row_stride, column_stride,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each continuation's total score, and each chunk's best. Penalties act on logprobs here, hence a second pass."""
    start_next_kernel(OVERLAP)
    row, chunk, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    SETTINGS += row * SETTINGS_WORDS
    wait_for_inputs(OVERLAP)
    if tl.load(SETTINGS + BEAMS) == 0:
        return
    token = chunk.to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    live = token < VOCABULARY
    SUMMARIES += row * SUMMARY_WORDS * chunks
    _tops, normalizer = load_normalizer(SUMMARIES, chunks, CHUNKS)
    logprobs = tl.load(LOGITS + row * row_stride + token * column_stride, live, -INF) - normalizer
    scores = adjust(logprobs, token, SETTINGS, COUNTS, BIAS, IS_EOS, MARKS, VOCABULARY)
    scores += tl.load(BEAM_SCORES + tl.load(SETTINGS + SEAT))
    tl.store(SCORES + row * VOCABULARY + token, scores, live)
    tl.store(SUMMARIES + BEST_NOISY * chunks + chunk, tl.where(tl.abs(normalizer) < INF, tl.max(scores), INF))


@triton.jit
def put(record, place, token, score, parent):
    """Set one beam's token, score and parent."""
    here = tl.arange(0, MAX_BEAMS) == place
    return tl.where(here, token, record[0]), tl.where(here, score, record[1]), tl.where(here, parent, record[2])


@triton.jit
def store_record(at, record, live):
    tl.store(at, record[0], live)
    tl.store(at + 1, record[1].to(tl.int32, bitcast=True), live)
    tl.store(at + 2, record[2], live)


@triton.jit(do_not_specialize=["SETTINGS", "context"])
def select_kernel(
    SETTINGS, SCORES, SUMMARIES, IS_EOS, LAST_TOKENS, HISTORY, PLACES, BEAM_SCORES, RESULTS, context,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The first beam's program takes the best continuations in order, until each beam has one that goes on."""
    start_next_kernel(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    SETTINGS += row * SETTINGS_WORDS
    beams, ends_on_eos = tl.load(SETTINGS + BEAMS), tl.load(SETTINGS + ENDS_ON_EOS)
    wait_for_inputs(OVERLAP)
    if (beams == 0) | (tl.load(SETTINGS + BEAM) != 0):
        return

    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    beam, chunk = tl.arange(0, MAX_BEAMS), tl.arange(0, CHUNKS)[None, :]
    live, cell = beam < beams, beam[:, None] * CHUNKS + chunk
    tops_at = SUMMARIES + ((row + beam[:, None]) * SUMMARY_WORDS + BEST_NOISY) * chunks + chunk
    tops = tl.load(tops_at, live[:, None] & (chunk < chunks), -INF)
    going_on = (tl.zeros_like(beam), tl.full((MAX_BEAMS,), -INF, tl.float32), tl.zeros_like(beam))
    best_of_all = going_on
    best, kept, rank = tl.max(tops), 0, 0
    failed = not tl.abs(best) < INF
    while (kept < beams) & (tl.abs(best) < INF):
        chosen = tl.min(tl.where(tops == best, cell, MAX_BEAMS * CHUNKS))
        parent, tokens = chosen // CHUNKS, chosen % CHUNKS * CHUNK + tl.arange(0, CHUNK)
        OWN = SCORES + (row + parent) * VOCABULARY
        scores = tl.load(OWN + tokens, tokens < VOCABULARY, -INF)
        token = tl.min(tl.where(scores == best, tokens, VOCABULARY - 1))
        tl.store(OWN + token, -INF)
        tl.debug_barrier()  # a later round may read this chunk again
        tops = tl.where(cell == chosen, tl.max(tl.where(tokens == token, -INF, scores)), tops)
        goes_on = tl.load(IS_EOS + token).to(tl.int32) * ends_on_eos == 0
        best_of_all = put(best_of_all, rank, token, best, parent)
        going_on = put(going_on, tl.where(goes_on, kept, -1), token, best, parent)
        best, kept, rank = tl.max(tops), kept + goes_on.to(tl.int32), rank + 1

    RESULTS += (row + beam) * RESULT_WORDS
    store_record(RESULTS, (going_on[0] + tl.where(failed, FAILED, 0), going_on[1], going_on[2]), live)
    store_record(RESULTS + 3, best_of_all, live)
    seats = tl.load(SETTINGS + beam * SETTINGS_WORDS + SEAT, live, 0).to(tl.int64)
    tl.store(LAST_TOKENS + seats, going_on[0], live)
    tl.store(BEAM_SCORES + seats, going_on[1], live)

    # Each beam takes over its parent's tokens and their places in the cache. The cache itself is never copied.
    fork, draw = tl.load(SETTINGS + PROMPT_LENGTH) - 1, tl.load(SETTINGS + DRAW)
    length, own = fork + draw + 1, seats * context
    parents = tl.load(SETTINGS + going_on[2] * SETTINGS_WORDS + SEAT).to(tl.int64) * context
    for start in range(fork, length, TILE):
        at = start + tl.arange(0, TILE)[None, :]
        copied = live[:, None] & (at < length)
        history, places = (
            tl.load(HISTORY + parents[:, None] + at, copied),
            tl.load(PLACES + parents[:, None] + at, copied),
        )
        tl.debug_barrier()  # in place: every read comes before any write
        tl.store(HISTORY + own[:, None] + at, history, copied)
        tl.store(PLACES + own[:, None] + at, places, copied)
    tl.store(HISTORY + own + length, going_on[0], live)
    tl.store(PLACES + own + length, fork + (draw + 1) * beams + beam, live)
