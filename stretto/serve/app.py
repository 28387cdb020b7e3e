"""The routes."""

from collections.abc import Sequence
from typing import NoReturn

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from stretto.serve import encoding
from stretto.serve.errors import ApiError
from stretto.serve.generating import Chat, Completions
from stretto.serve.guard import Guard
from stretto.serve.metrics import Metrics
from stretto.serve.models import Served, find_model
from stretto.serve.policy import Policy
from stretto.serve.replies import reply
from stretto.serve.wire import ChatBody, ClassifyBody, CompletionBody, EmbeddingBody, RerankBody


def create_app(models: Sequence[Served], policy: Policy) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None, redirect_slashes=False), Metrics(models)
    app.add_middleware(Guard, policy=policy, metrics=metrics)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> NoReturn:
        raise ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await CompletionBody.read(request.scope["body"])
        return await Completions(body, find_model(models, body.model, "generate"), metrics).respond()

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await ChatBody.read(request.scope["body"])
        return await Chat(body, find_model(models, body.model, "generate"), metrics).respond()

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await EmbeddingBody.read(request.scope["body"])
        return await encoding.embed(body, find_model(models, body.model, "embed"), metrics)

    @app.post("/v1/classify")
    async def classify(request: Request) -> Response:
        body = await ClassifyBody.read(request.scope["body"])
        return await encoding.classify(body, find_model(models, body.model, "classify"))

    @app.post("/v1/rerank")
    async def rerank(request: Request) -> Response:
        body = await RerankBody.read(request.scope["body"])
        return await encoding.rerank(body, find_model(models, body.model, "rerank"))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return reply({"object": "list", "data": [model.card for model in models]})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return reply(find_model(models, name).card)

    @app.get("/health")
    async def health() -> Response:
        """It needs no key, so it names no model and no cause. The log and the metrics do."""
        healthy = all(model.problem is None for model in models)
        return reply({"status": "ok" if healthy else "failed"}, 200 if healthy else 503)

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return metrics.page()

    return app
