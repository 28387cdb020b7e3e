"""Embeddings, classification and reranking."""

import asyncio
import base64
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from starlette.responses import Response

from stretto.serve.errors import ApiError, blaming, check_limit
from stretto.serve.images import decode_images
from stretto.serve.metrics import Metrics
from stretto.serve.models import Served
from stretto.serve.replies import list_reply
from stretto.serve.wire import ClassifyBody, EmbeddingBody, RerankBody

INLINE_RESULTS = 8  # more are written on another thread, so that streams go on meanwhile


async def embed(body: EmbeddingBody, model: Served, metrics: Metrics) -> Response:
    def run(inputs: list[Any]) -> list[Any]:
        counts: list[int] = []
        return list(zip(model.engine.embed(inputs, body.truncate, token_counts=counts), counts, strict=True))

    def write(row: Any) -> Any:
        return row.tolist() if body.encoding_format == "float" else base64.b64encode(row.astype("<f4")).decode()

    if body.dimensions and body.dimensions != (width := (await asyncio.to_thread(model.engine.embed, [])).shape[1]):
        raise ApiError(400, f"This model's embeddings have {width} dimensions, and cannot be shortened", "dimensions")
    results = await _encode(model, "input", body.input, run, ("embed", body.truncate))
    tokens = sum(count for _, count in results)
    metrics.prompt_tokens.labels(model.name).inc(tokens)
    items = ({"object": "embedding", "index": at, "embedding": write(row)} for at, (row, _) in enumerate(results))
    return await _reply(model, "data", items, len(results), usage={"prompt_tokens": tokens, "total_tokens": tokens})


async def classify(body: ClassifyBody, model: Served) -> Response:
    def run(inputs: list[Any]) -> Any:
        return model.engine.classify(inputs, body.truncate, top_k=body.top_k)

    results = await _encode(model, "input", body.input, run, ("classify", body.truncate, body.top_k))
    items = (
        {"index": at, "label": best[0].label, "score": best[0].score, "predictions": [*map(dataclasses.asdict, best)]}
        for at, best in enumerate(results)
    )
    return await _reply(model, "data", items, len(results))


async def rerank(body: RerankBody, model: Served) -> Response:
    def run(documents: list[Any]) -> Any:
        return model.engine.rerank(body.query, documents, body.truncate)

    # The query is tokenised again with each document.
    repeated = len(body.query) * len(body.documents)
    check_limit("query", repeated, model.policy.max_body_bytes, "characters over all its documents")
    results = (await _encode(model, "documents", body.documents, run, None))[: body.top_n]
    items = (
        {"index": result.index, "relevance_score": result.score}
        | ({"document": {"text": result.document}} if body.return_documents else {})
        for result in results
    )
    return await _reply(model, "results", items, len(results))


async def _encode(
    model: Served, param: str, given: str | list[Any], run: Callable[[list[Any]], Sequence[Any]], kind: Hashable
) -> Sequence[Any]:
    inputs = [given] if isinstance(given, str) else given
    if not inputs:
        raise ApiError(400, f"{param} is empty", param)
    check_limit(param, len(inputs), model.policy.max_prompts, "inputs")
    with model.queueing(len(inputs)), blaming(param):
        if model.spec.body.patches is not None:
            return await model.batcher.call(
                lambda urls: run(decode_images(urls, model.policy.max_pixels)), inputs, None
            )
        return await model.batcher.call(run, inputs, kind)


async def _reply(model: Served, name: str, items: Iterable[Any], count: int, **fields: Any) -> Response:
    arguments = ({"object": "list", "model": model.name, **fields}, name, items)
    return list_reply(*arguments) if count <= INLINE_RESULTS else await asyncio.to_thread(list_reply, *arguments)
