import torch
from torch import Tensor

from stretto.kernels import runtime
from stretto.kernels.sampling.kernel import SUMMARY_WORDS, pick_kernel, score_kernel
from stretto.kernels.sampling.records import RESULT_WORDS, SamplerState

CHUNK = 2048  # logits a scoring program: even one row spreads over dozens of multiprocessors
TILE = 4096  # logits in flight while one program reads a row again


def sample(logits: Tensor, settings: Tensor, state: SamplerState, overlap: bool) -> Tensor:
    rows, vocabulary = logits.shape
    chunks = runtime.ceil_div(vocabulary, CHUNK)
    scores, noisy = (
        logits.new_empty(rows, vocabulary),
        logits.new_empty(rows, vocabulary),
    )  # only filtered rows use these
    summaries = logits.new_empty(rows, SUMMARY_WORDS.value, chunks)
    results = logits.new_empty(rows, RESULT_WORDS, dtype=torch.int32)
    options = dict(VOCABULARY=vocabulary, CHUNK=CHUNK, **runtime.overlap_options(overlap, logits.device))
    runtime.launch(
        score_kernel, (rows, chunks),
        logits, settings, state.counts, state.bias, state.is_eos, scores, noisy, summaries, *logits.stride(),
        num_warps=4, **options,
    )  # fmt: skip
    runtime.launch(
        pick_kernel, (rows,),
        logits, settings, state.counts, state.last_tokens, scores, noisy, summaries, results, *logits.stride(),
        CHUNKS=runtime.power_of_two(chunks), TILE=TILE, num_warps=8, **options,
    )  # fmt: skip
    return results
