import base64
import io

import numpy as np
import openai
import pytest
from PIL import Image

TEXTS = ["the fox", "", "a, b"]


def data_url(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 24}], ids=["base64", "float"])
def test_embeddings(options, server, direct):
    answer = server.client.embeddings.create(model="bert", input=TEXTS * 4, **options)
    np.testing.assert_allclose([x.embedding for x in answer.data], direct("bert").embed(TEXTS * 4), atol=1e-5)
    assert [x.index for x in answer.data] == list(range(12))
    assert answer.usage.prompt_tokens == 4 * (4 + 2 + 5)


def test_a_long_text_is_cut_only_on_request(server):
    with pytest.raises(openai.BadRequestError, match="Input 1 has 52 tokens"):
        server.client.embeddings.create(model="bert", input=["a", "fox " * 50])
    cut = server.client.embeddings.create(model="bert", input="fox " * 50, extra_body={"truncate": True})
    assert cut.usage.total_tokens == 42


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {"model": "bert", "input": [[5, 6]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"model": "bert", "input": [5, 6]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"model": "bert", "input": []}, "empty"),
        ("embeddings", {"model": "bert", "input": ["a"] * 2049}, "limit is 2048"),
        ("embeddings", {"model": "bert", "input": "a", "dimensions": 8}, "24 dimensions"),
        ("classify", {"model": "bert", "input": [["a", "b", "c"]]}, "input.0"),
        ("classify", {"model": "t5", "input": "a"}, "bert, scorer, vit"),
        ("rerank", {"query": "a", "documents": []}, "empty"),
        ("rerank", {"query": "a" * 3000, "documents": ["a"] * 2000, "truncate": True}, "over all its documents"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests(path, body, message, server):
    status, answer = server.call(f"/v1/{path}", body)
    assert status == 400
    assert message in answer["error"]["message"]


def test_classify_texts_and_pairs(server, direct):
    inputs = ["the fox", ["a", "the b"]]
    _, answer = server.call("/v1/classify", {"model": "bert", "input": inputs, "top_k": 2})
    for item, expected in zip(answer["data"], direct("bert").classify(inputs, top_k=2), strict=True):
        assert [(x["label"], x["score"]) for x in item["predictions"]] == [
            (x.label, pytest.approx(x.score, abs=1e-5)) for x in expected
        ]
        assert item["label"] == expected[0].label


def test_rerank_needs_no_model_name_where_only_one_can(server, direct):
    _, answer = server.call("/v1/rerank", {"query": "fox", "documents": TEXTS, "top_n": 2, "return_documents": True})
    assert answer["results"] == [
        {"index": x.index, "relevance_score": pytest.approx(x.score, abs=1e-5), "document": {"text": x.document}}
        for x in direct("scorer").rerank("fox", TEXTS)[:2]
    ]


def test_an_inline_image(server, direct):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8))
    _, answer = server.call("/v1/classify", {"model": "vit", "input": data_url(image)})
    assert answer["data"][0]["score"] == pytest.approx(direct("vit").classify(image)[0].score, abs=1e-5)


@pytest.mark.parametrize("path", ["/v1/classify", "/v1/embeddings"])
def test_no_other_image_is_read(path, server, tmp_path):
    (image := Image.new("RGB", (12, 12))).save(file := tmp_path / "fox.png")
    for given, message in (
        (str(file), "inline"),
        (file.as_uri(), "inline"),
        (f"http://127.0.0.1:{server.port}/health", "inline"),
        (data_url(image)[:-40], "cannot be read"),
        (data_url(image, "TIFF"), "cannot be read"),
        (data_url(Image.new("1", (8200, 8200))), "pixels"),
    ):
        status, answer = server.call(path, {"model": "vit", "input": given})
        assert (status, message in answer["error"]["message"]) == (400, True)
