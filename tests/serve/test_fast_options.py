"""`quantize` and `speculate`, alone and together, through the commands and the server."""

import json

import pytest

import stretto
from tests.serve.servers import in_a_process
from tests.test_cli import run  # noqa: F401

REPEATING = dict(temperature=1.0, seed=3, logit_bias={70: 14, 71: 9})


@pytest.mark.parametrize("quantize", [None, "int8", "fp8"])
@pytest.mark.parametrize("speculate", [None, "ngram", "itself"])
def test_generate_takes_both(quantize, speculate, run, checkpoint):  # noqa: F811
    given = dict(quantize=quantize, speculate=checkpoint() if speculate == "itself" else speculate)
    flags = [part for name, value in given.items() if value for part in (f"--{name}", value)]
    options = [part for name, value in REPEATING.items() for part in ("--option", f"{name}={json.dumps(value)}")]
    code, out, _ = run("generate", checkpoint(), "the", "--device", "cpu", "--logprobs", 0, *flags, *options)
    engine, line = stretto.Engine(checkpoint(), "cpu", quantize=quantize), json.loads(out)
    expected = engine.generate("the", logprobs=0, **REPEATING)
    assert (code, engine.model.quantization, line["token_ids"]) == (0, quantize, expected.token_ids)
    assert line["logprobs"] == pytest.approx(expected.logprobs, abs=1e-4)
    assert (line["accepted_draft_tokens"] > 0) == bool(speculate)


def test_a_loaded_model_is_quantised_as_a_copy(checkpoint):
    model = stretto.load(checkpoint(), "cpu")
    copied, loaded = (stretto.Engine(source, "cpu", quantize="int8") for source in (model, checkpoint()))
    assert (model.quantization, copied.model.quantization) == (None, "int8")
    assert copied.generate("the", max_new_tokens=9, logprobs=0) == loaded.generate("the", max_new_tokens=9, logprobs=0)
    assert stretto.Engine(copied.model, quantize="int8").model is copied.model


def test_the_server_takes_both(folder):
    engine = stretto.Engine(folder / "org/llama", "cpu", quantize="int8")
    expected = engine.generate("the", max_new_tokens=60, logprobs=0, **REPEATING)
    with in_a_process(
        folder, "org/llama", "bert", "--device", "cpu", "--quantize", "int8", "--speculate", "ngram"
    ) as server:
        asked = dict(model="org/llama", prompt="the", max_tokens=60, logprobs=0, **REPEATING)
        choices = [chunk.choices[0] for chunk in server.client.completions.create(**asked, stream=True)]
        assert "".join(choice.text for choice in choices) == expected.text
        logprobs = [x for choice in choices if choice.logprobs for x in choice.logprobs.token_logprobs]
        assert logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert 0 < server.metric("stretto_accepted_draft_tokens_total") <= server.metric("stretto_draft_tokens_total")
        assert server.call("/v1/embeddings", dict(model="bert", input="the fox"))[0] == 200
