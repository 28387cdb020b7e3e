"""LangChain and lm-eval against real checkpoints. Install `langchain-openai`, `lm-eval[api]` and `accelerate`."""

import json
from typing import Literal

import numpy as np
import pydantic
import pytest

import stretto
from stretto.models.checkpoint import Checkpoint
from tests.serve.servers import in_a_process

pytestmark = [pytest.mark.slow, pytest.mark.hub]

GPT2, CHAT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CAPITALS = {
    "France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi",
    "Canada": "Ottawa", "Turkey": "Ankara", "Brazil": "Brasília", "Iceland": "Reykjavík", "Spain": "Madrid",
    "Australia": "Canberra",
}  # fmt: skip
TASKS = {
    "choice": dict(output_type="multiple_choice", doc_to_choice="choices", doc_to_target="answer"),
    "last_word": dict(output_type="loglikelihood", doc_to_target=" {{city}}"),
    "rolling": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="{{question}} {{city}}."),
    "written": dict(
        output_type="generate_until",
        doc_to_target=" {{city}}",
        generation_kwargs=dict(until=[".", ","], do_sample=False, max_gen_toks=6),
    ),
}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    pytest.importorskip("lm_eval")
    for name in (GPT2, CHAT, EMBEDDER):
        Checkpoint.open(name).weight_files()  # the server is started offline
    with in_a_process(tmp_path_factory.mktemp("real"), GPT2, CHAT, EMBEDDER, "--device", "cpu") as server:
        yield server


def test_langchain(real):
    langchain = pytest.importorskip("langchain_openai")
    settings, engine = dict(base_url=str(real.client.base_url), api_key="unused"), stretto.Engine(CHAT, "cpu")
    question, chat = (
        "What is the capital of France?",
        langchain.ChatOpenAI(model=CHAT, temperature=0, max_tokens=24, **settings),
    )
    expected = engine.chat([{"role": "user", "content": question}], max_new_tokens=24, temperature=0)
    answer = chat.invoke(question)
    assert (answer.content, answer.usage_metadata["input_tokens"]) == (expected.text, expected.prompt_tokens)
    assert "".join(chunk.content for chunk in chat.stream(question, stream_usage=True)) == expected.text

    class Capital(pydantic.BaseModel):
        city: Literal["Rome", "Paris", "Lima"]

    parsed = chat.with_structured_output(Capital).invoke(question)
    assert isinstance(parsed, Capital)
    text = langchain.OpenAI(model=CHAT, temperature=0, max_tokens=6, **settings).invoke("One, two,")
    assert text == engine.generate("One, two,", max_new_tokens=6, temperature=0).text
    embedder = langchain.OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **settings)
    texts = list(CAPITALS)
    np.testing.assert_allclose(embedder.embed_documents(texts), stretto.Engine(EMBEDDER, "cpu").embed(texts), atol=1e-5)
    print(repr(answer.content), repr(parsed), repr(text))


def test_lm_eval_scores_as_it_does_through_transformers(real, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import lm_eval
    from lm_eval.tasks import TaskManager

    cities = list(CAPITALS.values())
    with (tmp_path / "capitals.jsonl").open("w") as file:
        for at, (country, city) in enumerate(CAPITALS.items()):
            question = f"The capital of Germany is Berlin. The capital of {country} is"
            choices = sorted(cities[at - back] for back in range(4))
            print(
                json.dumps(dict(question=question, city=city, choices=choices, answer=choices.index(city))), file=file
            )
    data = dict(data_files={"test": file.name}, cache_dir=str(tmp_path / "cache"))
    for name, task in TASKS.items():
        shared = dict(task=name, dataset_path="json", dataset_kwargs=data, test_split="test", doc_to_text="question")
        (tmp_path / f"{name}.yaml").write_text(json.dumps(shared | task))

    def scores(model, /, **arguments):
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        run = lm_eval.simple_evaluate(
            model, arguments, list(TASKS), batch_size=4, device="cpu", task_manager=tasks, bootstrap_iters=0
        )
        found = {(task, name): x for task, own in run["results"].items() for name, x in own.items() if "," in name}
        written = [sample["filtered_resps"] for sample in run["samples"]["written"]]
        return {key: x for key, x in found.items() if "stderr" not in key[1]}, written

    ours = scores("local-completions", model=GPT2, base_url=f"{real.client.base_url}completions", max_length=1024)
    theirs = scores("hf", pretrained=GPT2, dtype="float32")
    for key, score in ours[0].items():
        print(*key, score, theirs[0][key])
    assert ours == (pytest.approx(theirs[0], rel=1e-4), theirs[1])
