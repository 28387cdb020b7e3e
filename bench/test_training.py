"""A GPT-2 training step with AdamW and no dropout, under bf16 autocast on a GPU, beside transformers."""

import copy

import pytest
import torch
import transformers

import stretto
from bench.harness import DEVICE, ON_GPU, Run, cases, eager, limit, race
from bench.passes import HALF
from bench.report import OURS
from bench.twins import peer_of

SETTINGS = dict(vocab_size=50304, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0, use_cache=False)
CASES = [(16, 1024), (5, 333), (1, 64)] if ON_GPU else [(2, 256), (1, 37)]


def stepper(model, ids):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@pytest.mark.parametrize(("batch", "length"), cases(CASES, quick=[(16, 1024)]))
def test_train_gpt2(batch, length, benchmark):
    ids = torch.randint(SETTINGS["vocab_size"], (batch, length), device=DEVICE)
    model = stretto.create(dict(model_type="gpt2", **SETTINGS), DEVICE)
    if ON_GPU:  # a copy is measured, so that the peers can start from the same weights
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        eager(stepper(copy.deepcopy(model), ids), 2)()
        benchmark.extra_info["peak_bytes"] = torch.cuda.max_memory_allocated() - held
    peer = peer_of(model, transformers.GPT2Config(**SETTINGS), transformers.AutoModelForCausalLM).train()
    steps = {OURS: stepper(model, ids), "transformers": stepper(peer, ids)}
    if ON_GPU and not Run.quick:
        steps["transformers compiled"] = stepper(torch.compile(copy.deepcopy(peer)), ids)
    curves = [torch.stack([step() for _ in range(2)]) for step in steps.values()]
    for curve in curves[1:]:
        torch.testing.assert_close(curves[0], curve, rtol=0, atol=0.02 if ON_GPU else 1e-3)

    spec, weights = model.spec.body, sum(weight.numel() for weight in model.parameters())
    flops = ids.numel() * (6 * weights + 6 * len(spec.layers) * spec.width * length)
    least = limit(HALF, flops=flops)
    trials = {name: eager(step, 5 if ON_GPU else 1) for name, step in steps.items()}
    # On a CPU the first steps are slowed, by chance, by the system finding pages for the gradients.
    race(benchmark, trials, rounds=3 if ON_GPU else 9, work=ids.numel(), least_seconds=least)
