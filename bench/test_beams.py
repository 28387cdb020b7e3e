"""Beam search of encoder-decoders through `Engine`, beside transformers: 4 beams, encoder included."""

import pytest
import torch
import transformers

from bench.harness import DEVICE, ON_GPU, Run, cases, eager, race
from bench.report import OURS
from bench.twins import twins

CONFIGS = {
    "bart-large": transformers.BartConfig(forced_eos_token_id=None, eos_token_id=None),
    "t5-small": transformers.T5Config(decoder_start_token_id=0, eos_token_id=None),
}
TARGETS = {
    ("bart-large", 1, 512, 64): "45 ms",
    ("bart-large", 16, 512, 64): "85 ms",
    ("t5-small", 1, 512, 64): "25 ms",
    ("t5-small", 16, 512, 64): "35 ms",
}
if ON_GPU:
    CASES = [*TARGETS, ("t5-small", 3, 77, 150)]
else:
    CASES = [("bart-large", 1, 128, 16), ("t5-small", 1, 512, 32), ("t5-small", 8, 77, 32)]


@pytest.mark.parametrize(("name", "batch", "source", "new_tokens"), cases(CASES, quick=[("bart-large", 1, 512, 64)]))
def test_beams(name, batch, source, new_tokens, benchmark):
    engine, peer = twins(CONFIGS[name], transformers.AutoModelForSeq2SeqLM, max_batch_size=4 * batch)
    ids, options = torch.randint(3, 30000, (batch, source), device=DEVICE), dict(num_beams=4, max_new_tokens=new_tokens)
    prompts = ids.tolist()

    # Random weights are full of near ties, so the check is that our best sequence has the score that we say.
    done = engine.generate(prompts, **options)[-1]
    with torch.no_grad():
        loss = peer(ids[-1:], labels=ids.new_tensor([done.token_ids])).loss
    assert len(done.token_ids) == new_tokens
    assert done.score == pytest.approx(-loss.item(), abs=0.15 if ON_GPU else 1e-3)

    trials = {OURS: lambda: engine.generate(prompts, **options), "transformers": lambda: peer.generate(ids, **options)}
    if ON_GPU and not Run.quick:
        torch.compiler.reset()
        trials["transformers compiled"] = lambda: peer.generate(ids, cache_implementation="static", **options)
    target = TARGETS.get((name, batch, source, new_tokens))
    race(benchmark, {key: eager(call) for key, call in trials.items()}, rounds=3, target=target)
    engine.close()
