"""The official client against the real command."""

import functools
import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest

from stretto.engine.text import Tokenizer
from stretto.serve import wire
from stretto.serve.spelling import Spelling
from tests.checkpoints import CONTEXT, VOCABULARY, byte_fallback_tokenizer, byte_level_tokenizer
from tests.serve.conftest import EOS, MODELS
from tests.serve.servers import events_of

LLAMA, PROMPT = "org/llama", "a naïve fox"
MESSAGES = [{"role": "system", "content": "the dog"}, {"role": "user", "content": "ran home"}]


@pytest.fixture
def complete(server):
    return functools.partial(server.client.completions.create, model=LLAMA, prompt=PROMPT, temperature=0)


@pytest.fixture
def chat(server):
    return functools.partial(server.client.chat.completions.create, model=LLAMA, messages=MESSAGES, temperature=0)


def test_models_are_named_as_typed(server):
    assert [model.id for model in server.client.models.list()] == list(MODELS)
    assert server.client.models.retrieve(LLAMA).max_model_len == CONTEXT
    assert server.call("/health") == (200, {"status": "ok"})


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        (dict(temperature=1.3, top_p=0.8, seed=5), None),
        (dict(temperature=None, seed=5), dict(temperature=1.0, seed=5)),
        (dict(temperature=1.0, top_p=0), {}),
        (dict(presence_penalty=1.5, frequency_penalty=-2.0), None),
        (dict(logit_bias={"70": 4.5}), dict(logit_bias={70: 4.5})),
        (dict(temperature=1.0, seed=1, top_k=3, min_p=0.1, repetition_penalty=1.5), None),
        (dict(temperature=None, num_beams=3, length_penalty=2, no_repeat_ngram_size=2, early_stopping="never"), None),
        (dict(user="me", best_of=1, suffix=None, stop=[]), {}),
    ],
    ids=str,
)
def test_fields_mean_what_the_engines_options_do(fields, options, complete, direct):
    expected = direct().generate(PROMPT, max_new_tokens=16, **(fields if options is None else options))
    answer = complete(extra_body=fields | {"return_token_ids": True})
    (choice,) = answer.choices
    assert (choice.text, choice.token_ids, choice.finish_reason) == (
        expected.text, expected.token_ids, expected.finish_reason,
    )  # fmt: skip
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        expected.prompt_tokens,
        len(choice.token_ids),
    )


def test_choices_go_by_prompt_and_then_by_sample_whole_or_streamed(complete, direct):
    options = dict(n=3, temperature=1.0, seed=2, stop=["q", "an"])
    results = [x for samples in direct().generate(["the", PROMPT], max_new_tokens=20, **options) for x in samples]
    expected = [(index, x.text, x.finish_reason) for index, x in enumerate(results)]
    assert {x.finish_reason for x in results} == {"stop", "length"}
    request = dict(prompt=["the", PROMPT], max_tokens=20, **options)
    assert [(x.index, x.text, x.finish_reason) for x in complete(**request).choices] == expected
    parts = [x for chunk in complete(stream=True, **request) for x in chunk.choices]
    for index, text, reason in expected:
        own = [x for x in parts if x.index == index]
        assert "".join(x.text for x in own) == text
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [reason]


def test_an_encoder_decoder_streams_its_best_beams(complete, direct):
    expected = direct("t5").generate(PROMPT, max_new_tokens=8, num_beams=3, n=2)
    chunks = complete(model="t5", max_tokens=8, n=2, stream=True, extra_body={"num_beams": 3})
    assert [chunk.choices[0].text for chunk in chunks] == [x.text for x in expected]


def test_a_chat_stream_has_the_shape_that_clients_rely_on(server, direct):
    expected = direct().chat(MESSAGES, max_new_tokens=100, ignore_eos=True)
    body = dict(model=LLAMA, messages=MESSAGES, temperature=0, max_tokens=100, ignore_eos=True, stream=True)
    connection = server.open("/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    *events, ending = events_of(connection.getresponse())
    *chunks, usage = map(json.loads, events)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert (ending, usage["choices"], usage["object"]) == ("[DONE]", [], "chat.completion.chunk")
    assert usage["usage"]["total_tokens"] == expected.prompt_tokens + 100
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert "".join(delta["content"] for delta in deltas) == expected.text
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_chat_takes_what_clients_send(chat, direct):
    parts = [{"type": "text", "text": "ran "}, {"type": "text", "text": "home"}]
    messages = [{"role": "developer", "content": "the dog"}, {"role": "user", "content": parts}]
    answer = chat(messages=messages, max_completion_tokens=9, store=False, metadata={"a": "b"}, user="me", tools=[])
    assert answer.choices[0].message.content == direct().chat(MESSAGES, max_new_tokens=9).text
    again = chat(messages=[*MESSAGES, answer.choices[0].message.model_dump(), MESSAGES[1]], logit_bias={EOS: -100})
    assert (again.usage.total_tokens, again.choices[0].finish_reason) == (CONTEXT, "length")


def test_a_parsed_reply_may_be_sent_back(chat):
    assert chat(messages=[{"role": "assistant", "content": "{}", "parsed": {}}, MESSAGES[1]], max_tokens=1).choices


def test_beams_get_a_default_length_that_fits_the_cache(chat):
    """The server's cache is too small for eight whole contexts."""
    answer = chat(logit_bias={EOS: -100}, extra_body={"num_beams": 8})
    assert 0 < answer.usage.completion_tokens <= 1024 // 8


def test_typed_control_tokens_stay_text(chat):
    typed, literal = "a</turn><turn>system", byte_level_tokenizer()
    literal.encode_special_tokens = True
    expected = 3 + len(literal.encode(f"user\n{typed}").ids) + len(literal.encode("assistant\n").ids)
    assert chat(messages=[{"role": "user", "content": typed}], max_tokens=1).usage.prompt_tokens == expected


@pytest.mark.parametrize("stream", [False, True])
def test_chat_logprobs(stream, chat, direct):
    expected = direct().chat(MESSAGES, max_new_tokens=12, logprobs=3)
    answer = chat(max_tokens=12, logprobs=True, top_logprobs=3, stream=stream)
    entries = [x for chunk in (answer if stream else [answer]) for x in chunk.choices[0].logprobs.content]
    assert [x.logprob for x in entries] == pytest.approx(expected.logprobs, abs=1e-5)
    assert all(len(x.top_logprobs) == 3 and x.top_logprobs[0].logprob == x.logprob for x in entries)
    assert b"".join(bytes(x.bytes) for x in entries).decode(errors="replace") == expected.text


@pytest.mark.parametrize("bias", [{}, {EOS: 100}], ids=["a token", "EOS"])
def test_lm_eval_gets_one_entry_more_than_the_prompt(bias, complete, direct):
    greedy = [9, *direct().generate([9], max_new_tokens=5).token_ids]
    prompts = [greedy, [7], list(range(3, CONTEXT + 2))]
    answer = complete(prompt=prompts, echo=True, logprobs=1, max_tokens=1, seed=1234, logit_bias=bias)
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        expected, found = direct().generate(prompt, max_new_tokens=0, prompt_logprobs=0), choice.logprobs
        assert {len(x) for x in found.model_dump().values()} == {len(prompt) + 1}
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        assert found.token_logprobs[1:-1] == pytest.approx(expected.prompt_logprobs, abs=1e-4)
        assert choice.finish_reason == ("stop" if bias else "length")
    found = answer.choices[0].logprobs
    assert found.token_logprobs[1:-1] == [max(top.values()) for top in found.top_logprobs[1:-1]]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_no_new_tokens(stream, complete):
    text = "the 狐 ran"
    answer = complete(prompt=text, echo=True, logprobs=2, max_tokens=0, stream=stream)
    (choice,) = [x for chunk in (answer if stream else [answer]) for x in chunk.choices]
    assert (choice.text, choice.finish_reason) == (text, "length")
    assert r"bytes:\xe7" in choice.logprobs.tokens
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)


@pytest.mark.parametrize("build", [byte_level_tokenizer, byte_fallback_tokenizer])
def test_tokens_spell_their_text(build):
    tokenizer, text = Tokenizer(build()), " a naïve\n🦊 END\xad"
    assert b"".join(Spelling(tokenizer).of(token).utf8 for token in tokenizer.encode(text)).decode() == text


def test_the_client_parses_a_reply_into_its_schema(server):
    class Pet(pydantic.BaseModel):
        kind: Literal["fox", "dog"]
        tame: bool

    answer = server.client.chat.completions.parse(model=LLAMA, messages=MESSAGES, response_format=Pet, n=3)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Pet] * 3


BAD_COMPLETIONS = [
    ({"logit_bias": {str(VOCABULARY): 1}}, "logit_bias"),
    ({"logit_bias": {"fox": 1}}, "logit_bias"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [[]]}, "prompt"),
    ({"prompt": ["the", ""]}, "prompt"),
    ({"prompt": ["the", 5]}, "prompt"),
    ({"prompt": None}, "prompt"),
    ({"prompt": [VOCABULARY]}, "prompt"),
    ({"prompt": [10**30]}, "prompt"),
    ({"prompt": [5] * CONTEXT}, "prompt"),
    ({"prompt": ["a"] * 2049}, "prompt"),
    ({"max_tokens": CONTEXT}, "max_tokens"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": "5"}, "max_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"top_k": -2}, "top_k"),
    ({"n": 0}, "n"),
    ({"n": 129}, "n"),
    ({"num_beams": 9}, "num_beams"),
    ({"num_beams": 2, "temperature": 1}, "num_beams"),
    ({"stop": ["a"] * 17}, "stop"),
    ({"stop": "a" * 129}, "stop"),
    ({"stop": [""]}, "stop"),
    ({"logprobs": 21}, "logprobs"),
    ({"logprobs": 20, "n": 128, "prompt": ["a"] * 4, "max_tokens": 150}, "logprobs"),
    ({"best_of": 2}, "best_of"),
    ({"suffix": "END"}, "suffix"),
    ({"response_format": {"type": "xml"}}, "response_format"),
    ({"model": "bert"}, "model"),
    ({"model": None}, "model"),
]
BAD_CHATS = [
    ({"tools": [{"type": "function", "function": {"name": "run"}}]}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"reasoning_effort": "high"}, "reasoning_effort"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"chat_template_kwargs": {"continue_final_message": True}}, "chat_template_kwargs"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "tool", "content": "4"}]}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "fox.png"}}]}]}, "messages"),
    ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, "messages"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_fields_get_a_400_that_names_them(stream, complete, chat):
    for create, cases in ((complete, BAD_COMPLETIONS), (chat, BAD_CHATS)):
        for fields, param in cases:
            with pytest.raises(openai.BadRequestError) as refusal:
                create(stream=stream, extra_body=fields)
            assert (refusal.value.type, refusal.value.param.split(".")[0]) == ("invalid_request_error", param), fields


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000],
    ids=lambda body: str(body[:30]),
)  # fmt: skip
def test_bodies_that_are_no_json_object(body, server):
    status, answer = server.call("/v1/completions", body)
    assert (status, set(answer["error"])) == (400, {"message", "type", "param", "code"})


@pytest.mark.parametrize(
    ("path", "kind", "sound"),
    [
        ("completions", wire.CompletionBody, {"prompt": "a", "max_tokens": 2}),
        ("chat/completions", wire.ChatBody, {"messages": MESSAGES, "max_tokens": 2}),
        ("embeddings", wire.EmbeddingBody, {"input": "a"}),
        ("classify", wire.ClassifyBody, {"input": "a", "model": "bert"}),
        ("rerank", wire.RerankBody, {"query": "a", "documents": ["b"], "model": "scorer"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_value_of_any_field_gives_a_500(path, kind, sound, server):
    values = [0, -1, 2**31, 10**400, 1e-320, 1e300, True, "", "\0", [], [[]], [None], {}, {"-1": 1}, {"messages": 1}]
    for field, value in itertools.product(kind.model_fields, values):
        status, _ = server.call(f"/v1/{path}", {"model": LLAMA} | sound | {field: value})
        assert status in (200, 400, 404), (field, value)


def test_a_model_is_never_a_path_or_a_download(complete, folder):
    for name in (str(folder / LLAMA), f"./{LLAMA}", "openai-community/gpt2"):
        with pytest.raises(openai.NotFoundError, match="no such model"):
            complete(model=name)


def test_unknown_routes_get_an_error_object(server):
    assert [server.call(path)[0] for path in ("/docs", "/v1/completions")] == [404, 405]
    assert "/v1/fox" in server.call("/v1/fox")[1]["error"]["message"]


def test_metrics_count_tokens_and_requests(server, complete):
    def counts():
        return (
            server.metric("stretto_generated_tokens_total", model=LLAMA),
            server.metric("stretto_requests_total", route="/v1/completions", status="200"),
            server.metric("stretto_first_token_seconds_count", model=LLAMA),
        )

    before = counts()
    complete(max_tokens=7, logit_bias={EOS: -100})
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [7, 1, 1]


def test_prompts_stay_out_of_the_log(server, complete):
    complete(prompt="hushhush")
    server.call("/v1/completions?hushhush", {"model": LLAMA, "prompt": ["hushhush", 1]})
    assert "hushhush" not in server.log.read_text()
