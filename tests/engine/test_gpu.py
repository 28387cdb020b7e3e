"""What only a GPU shows: graphs, overlapped launches and device memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import stretto
from tests.checkpoints import random_prompts
from tests.engine.conftest import runner_of
from tests.engine.test_speculation import insist

pytestmark = pytest.mark.gpu

SHAPES = {
    "gpt2": dict(model_type="gpt2", n_layer=4),
    "llama": dict(
        model_type="llama", hidden_size=2048, intermediate_size=8192, num_hidden_layers=3, num_attention_heads=32,
        num_key_value_heads=8, vocab_size=32000,
    ),
}  # fmt: skip


@pytest.fixture(params=SHAPES)
def shape(request, tmp_path):
    transformers.AutoConfig.for_model(**SHAPES[request.param]).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("rows", [1, 2, 4, 16])
def test_overlapped_graphs_equal_eager_steps_to_the_bit(shape, rows, make_engine, device):
    """A full bucket runs the same kernels either way, so any difference is a race."""
    prompts, options = random_prompts(*[200] * rows), dict(max_new_tokens=200, ignore_eos=True, logprobs=0)
    graphed, eager = (
        make_engine(shape, device, None, random_weights=True, cuda_graphs=graphs, page_size=64, cache_tokens=8192)
        for graphs in (True, False)
    )
    assert graphed.generate(prompts, **options) == eager.generate(prompts, **options)
    assert runner_of(graphed).graphs.replays


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("draft", [False, True])
def test_overlapped_speculation_equals_eager_steps_to_the_bit(shape, rows, draft, make_engine, device):
    prompts, options = random_prompts(*[200] * rows), dict(max_new_tokens=200, ignore_eos=True, logprobs=0)
    settings = dict(random_weights=True, page_size=64, cache_tokens=8192, speculate=shape if draft else "ngram")
    graphed, eager = (
        insist(make_engine(shape, device, None, cuda_graphs=x, **settings), 4, 8, 1, 2) for x in (True, False)
    )
    assert graphed.generate(prompts, **options) == eager.generate(prompts, **options)
    assert {shape.run for shape in runner_of(graphed).graphs.replays} == {1, 2, 4, 8}


SOURCED = {
    "bart": dict(model_type="bart", encoder_layers=2, decoder_layers=2, forced_eos_token_id=None),
    "t5": dict(model_type="t5", num_layers=2),
}


@pytest.mark.parametrize("name", SOURCED)
@pytest.mark.parametrize("requests", [1, 16])
def test_overlapped_beam_searches_equal_eager_ones_to_the_bit(name, requests, make_engine, device, tmp_path):
    transformers.AutoConfig.for_model(**SOURCED[name]).save_pretrained(tmp_path)
    prompts, options = random_prompts(*[100] * requests), dict(num_beams=4, max_new_tokens=80, no_repeat_ngram_size=3)
    graphed, eager = (
        make_engine(tmp_path, device, None, random_weights=True, cuda_graphs=graphs, page_size=64, cache_tokens=16384)
        for graphs in (True, False)
    )
    assert graphed.generate(prompts, **options) == eager.generate(prompts, **options)


@pytest.mark.parametrize("tokens", [32, 512])
def test_an_encoders_graph_equals_its_eager_run_to_the_bit(tokens, make_engine, device, tmp_path):
    transformers.BertConfig(num_hidden_layers=3).save_pretrained(tmp_path)
    graphed, eager = (make_engine(tmp_path, device, None, random_weights=True, cuda_graphs=x) for x in (True, False))
    for text in random_prompts(*[tokens] * 20):
        assert (graphed.embed(text) == eager.embed(text)).all()


def test_16_bit_logprobs_stay_near_fp32(shape, make_engine, device):
    engine = make_engine(shape, device, None, random_weights=True, page_size=64, cache_tokens=8192)
    assert engine.dtype.itemsize == 2
    prompts = random_prompts(300, 5, 70)
    results = engine.generate(prompts, max_new_tokens=50, ignore_eos=True, logprobs=0)
    for prompt, done in zip(prompts, results, strict=True):
        with torch.no_grad():
            logits = engine.model.float()(torch.tensor([prompt + done.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(50), done.token_ids].tolist()
        assert done.logprobs == pytest.approx(expected, abs=16 * torch.finfo(engine.dtype).eps)


@pytest.mark.parametrize("speculate", [None, "ngram", "gpt2"])
def test_a_warmed_engine_compiles_nothing(speculate, checkpoint, make_engine, device, monkeypatch):
    import triton

    speculate, compiled = checkpoint(speculate) if speculate == "gpt2" else speculate, []
    engine = make_engine("qwen3", device, "bfloat16", max_batch_size=40, max_step_tokens=50, speculate=speculate)
    engine.warm_up()
    graphs = len(runner_of(engine).graphs.replays)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    requests = [engine.submit(p, max_new_tokens=len(p) % 23 + 1, top_p=0.9) for p in random_prompts(*range(1, 130))]
    for request in requests:
        request.result()
    if speculate:
        insist(engine, 2, 4, 8)
        for rows in (1, 3, 9, 20):
            engine.generate(random_prompts(*[5] * rows), max_new_tokens=40)
        assert engine.stats().draft_tokens > 100
    assert compiled == []
    assert len(runner_of(engine).graphs.replays) == graphs


def test_building_and_closing_20_times_leaves_memory_level(checkpoint, device):
    used = []
    for _ in range(20):
        with stretto.Engine(checkpoint(), device, max_batch_size=32) as engine:
            engine.generate(random_prompts(*[3] * 20), max_new_tokens=4)
        used.append(torch.cuda.memory_reserved())
    assert used[-1] <= used[1]


def test_two_engines_on_two_threads_and_streams(make_engine, device):
    prompts, engines = random_prompts(9, 30, 2), [make_engine(device=device) for _ in range(2)]

    def run(engine):
        with torch.cuda.stream(torch.cuda.Stream()):
            return engine.generate(prompts, max_new_tokens=60)

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(run, engines)
    assert first == second == make_engine(device=device, cuda_graphs=False).generate(prompts, max_new_tokens=60)


def test_closing_one_engine_leaves_the_graphs_of_another(shape, make_engine, device):
    first, second = (make_engine(shape, device, None, random_weights=True, cache_tokens=8192) for _ in range(2))
    prompts, options = random_prompts(*[3] * 96), dict(max_new_tokens=4, ignore_eos=True)  # enough rows for cuBLAS
    first.generate(prompts, **options)
    before = second.generate(prompts, **options)
    first.close()
    assert second.generate(prompts, **options) == before


def test_with_no_c_compiler_the_error_says_so(checkpoint, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "stretto", "generate", checkpoint(), "the"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 1
    assert "C compiler" in run.stderr
