"""`stretto serve` under load from another process, beside `Engine` doing the same work with no HTTP."""

import time

import numpy as np
import pytest
import torch

import stretto
from bench.decoders import config_of
from bench.harness import ON_GPU, race
from bench.load import run_clients
from bench.report import OURS
from tests.checkpoints import byte_level_tokenizer

servers = pytest.importorskip("tests.serve.servers")  # it needs the extra [dev]

if ON_GPU:  # by the number of clients: requests from each, prompt tokens, new tokens and rounds
    SHAPES, LOADS = ("gpt2", "1b"), {1: (8, 128, 256, 3), 16: (4, 128, 256, 3), 256: (2, 128, 256, 3)}
else:
    SHAPES, LOADS = ("gpt2",), {1: (2, 32, 32, 3), 16: (1, 16, 32, 3), 256: (1, 4, 8, 1)}
LIMITS = dict(max_batch_size=256, max_context=512, cache_tokens=256 * (384 if ON_GPU else 64))


@pytest.fixture(scope="module", params=SHAPES)
def both(request, tmp_path_factory):
    """A server and an engine with the same weights. Both detokenise, though few of their tokens have any text."""
    folder = tmp_path_factory.mktemp("server")
    config_of(request.param).save_pretrained(folder)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    flags = [word for name, value in LIMITS.items() for word in (f"--{name.replace('_', '-')}", value)]
    with (
        stretto.Engine(folder, random_weights=True, **LIMITS) as engine,
        servers.in_a_process(folder, ".", "--random-weights", *flags, settings={}, patience=900) as server,
    ):
        engine.warm_up()
        yield server, engine


@pytest.mark.parametrize("clients", LOADS)
def test_serving(clients, both, benchmark):
    """New tokens a second, prefill included. The delays are those of the timed rounds."""
    (server, engine), (turns, length, new_tokens, rounds), timelines = both, LOADS[clients], []

    def fresh_prompts():
        return torch.randint(engine.model.spec.vocabulary, (clients, turns, length)).tolist()

    def over_http():
        prompts, start = fresh_prompts(), time.perf_counter()
        timelines.append(run_clients(server.port, prompts, new_tokens, timeout=300))
        seconds = time.perf_counter() - start
        assert [len(timeline.token_ids) for timeline in timelines[-1]] == [new_tokens] * clients * turns
        return seconds

    def directly():
        prompts, start = fresh_prompts(), time.perf_counter()
        for turn in zip(*prompts, strict=True):
            engine.generate(turn, max_new_tokens=new_tokens)
        return time.perf_counter() - start

    trials = {OURS: over_http, "Engine": directly}
    race(benchmark, trials, rounds=rounds, work=clients * turns * new_tokens, target="0.90x")
    timed = [timeline for each in timelines[1:] for timeline in each]
    waits, tokens = np.array([gap for timeline in timed for gap in timeline.gaps() if gap[1]]).T
    delays = {
        "first token": [timeline.first_token_seconds for timeline in timed],
        "between tokens": np.repeat(waits / tokens, tokens.astype(int)),  # a chunk's tokens share its wait
        "between chunks": waits,
    }
    benchmark.extra_info["delays"] = {name: np.percentile(x, [50, 99]).tolist() for name, x in delays.items()}
