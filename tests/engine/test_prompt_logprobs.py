import math

import pytest
import torch

import stretto
from stretto.engine import runner
from tests.checkpoints import edit_json, peer_model, peer_tokens, random_prompts


@torch.no_grad()
def check_against_transformers(prompt, done, count):
    expected = peer_model("llama")(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    assert done.prompt_logprobs == pytest.approx(expected[range(len(expected)), prompt[1:]].tolist(), abs=1e-4)
    assert [list(top) for top in done.prompt_top_logprobs] == expected.topk(count).indices.tolist()


@pytest.mark.parametrize("new_tokens", [0, 6])
@pytest.mark.parametrize("step_tokens", [1, 7, 1000])
def test_they_are_transformers_however_the_prompt_is_cut(step_tokens, new_tokens, make_engine):
    engine, prompts = make_engine(max_step_tokens=step_tokens), random_prompts(1, 2, 8, 23)
    engine.generate(prompts, max_new_tokens=1)  # leaves pages that must not be reused
    results = engine.generate(prompts, max_new_tokens=new_tokens, prompt_logprobs=2)
    for prompt, done in zip(prompts, results, strict=True):
        check_against_transformers(prompt, done, 2)
        assert done.token_ids == peer_tokens(peer_model("llama"), prompt, 6)[:new_tokens]
        assert done.finish_reason == "length"


def test_they_survive_preemption(make_engine):
    engine, prompts = make_engine(cache_tokens=64, max_step_tokens=5), random_prompts(9, 14, 21, 17)
    for prompt, done in zip(prompts, engine.generate(prompts, max_new_tokens=30, prompt_logprobs=1), strict=True):
        check_against_transformers(prompt, done, 1)
    assert engine.stats().preemptions


def test_the_kernels_give_them_beside_a_decoding_request(make_engine, device):
    engine, (first, second) = make_engine(device=device), random_prompts(2, 5)
    other = engine.submit(first, max_new_tokens=3)
    engine.step()
    check_against_transformers(second, engine.generate(second, max_new_tokens=0, prompt_logprobs=2), 2)
    assert other.result().token_ids == peer_tokens(peer_model("llama"), first, 3)


def test_few_rows_of_logits_exist_at_a_time(make_engine, monkeypatch):
    engine, (prompt,), rows = make_engine(), random_prompts(50), []
    monkeypatch.setattr(runner, "SCORED_ROWS", 16)
    engine.model.head.register_forward_hook(lambda module, inputs, logits: rows.append(len(logits)))
    check_against_transformers(prompt, engine.generate(prompt, max_new_tokens=0, prompt_logprobs=1), 1)
    assert rows == [16, 16, 16, 1, 1]


def test_a_token_has_the_very_logprob_of_its_top_entry(make_engine):
    engine = make_engine()
    prompt = [5, *engine.generate([5], max_new_tokens=8).token_ids]
    done = engine.generate(prompt, max_new_tokens=0, prompt_logprobs=1)
    assert done.prompt_top_logprobs == [{token: x} for token, x in zip(prompt[1:], done.prompt_logprobs, strict=True)]


def test_a_closing_eos_keeps_its_logprob(make_engine, own_checkpoint):
    free, folder = make_engine().generate([5, 6], max_new_tokens=2, logprobs=0), own_checkpoint()
    edit_json(folder / "generation_config.json", eos_token_id=free.token_ids[1])
    done = make_engine(folder).generate([5, 6], logprobs=0)
    assert [*done.logprobs, done.eos_logprob] == free.logprobs


def test_non_finite_logits_inside_a_prompt_are_an_error(make_engine):
    engine = make_engine()
    engine.model.head.register_forward_hook(
        lambda module, inputs, logits: logits * (math.nan if len(logits) > 1 else 1)
    )
    with pytest.raises(stretto.GenerationError, match="not finite"):
        engine.generate([5, 6, 7], max_new_tokens=1, prompt_logprobs=0)


@pytest.mark.parametrize(
    ("model", "options", "message"), [("t5", {}, "encoder-decoder"), ("gpt2", {"num_beams": 2}, "Beam")]
)
def test_where_there_are_none(model, options, message, make_engine):
    with pytest.raises(ValueError, match=message):
        make_engine(model).generate([5, 6], prompt_logprobs=0, **options)
