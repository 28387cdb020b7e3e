"""The routes."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from stretto.serve import encoding
from stretto.serve.errors import ApiError
from stretto.serve.generating import Chat, Completions
from stretto.serve.guard import Guard
from stretto.serve.metrics import Metrics
from stretto.serve.models import Served, find_model
from stretto.serve.policy import Policy
from stretto.serve.replies import reply
from stretto.serve.wire import ChatBody, ClassifyBody, CompletionBody, EmbeddingBody, RerankBody

Endpoint = Callable[[Scope], Awaitable[ASGIApp]]


class _Handler:
    """An endpoint as an ASGI app. FastAPI's own wrapper, which solves dependencies, would cost more than most do."""

    def __init__(self, path: str, endpoint: Endpoint) -> None:
        self._name, self._endpoint = path, endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route_name"] = self._name
        response = await self._endpoint(scope)
        await response(scope, receive, send)


def create_app(models: Sequence[Served], policy: Policy) -> ASGIApp:
    app, metrics = FastAPI(openapi_url=None, redirect_slashes=False), Metrics(models)
    app.add_middleware(Guard, policy=policy, metrics=metrics)

    def route(method: str, path: str) -> Callable[[Endpoint], None]:
        return lambda endpoint: app.add_route(path, _Handler(path, endpoint), [method])  # type: ignore[arg-type]

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> NoReturn:
        raise ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")

    @route("POST", "/v1/completions")
    async def completions(scope: Scope) -> ASGIApp:
        body = await CompletionBody.read(scope["body"])
        return await Completions(body, find_model(models, body.model, "generate"), metrics).respond(len(scope["body"]))

    @route("POST", "/v1/chat/completions")
    async def chat(scope: Scope) -> ASGIApp:
        body = await ChatBody.read(scope["body"])
        return await Chat(body, find_model(models, body.model, "generate"), metrics).respond(len(scope["body"]))

    @route("POST", "/v1/embeddings")
    async def embeddings(scope: Scope) -> Response:
        body = await EmbeddingBody.read(scope["body"])
        return await encoding.embed(body, find_model(models, body.model, "embed"), metrics)

    @route("POST", "/v1/classify")
    async def classify(scope: Scope) -> Response:
        body = await ClassifyBody.read(scope["body"])
        return await encoding.classify(body, find_model(models, body.model, "classify"))

    @route("POST", "/v1/rerank")
    async def rerank(scope: Scope) -> Response:
        body = await RerankBody.read(scope["body"])
        return await encoding.rerank(body, find_model(models, body.model, "rerank"))

    @route("GET", "/v1/models")
    async def list_models(scope: Scope) -> Response:
        return reply({"object": "list", "data": [model.card for model in models]})

    @route("GET", "/v1/models/{name:path}")
    async def show_model(scope: Scope) -> Response:
        return reply(find_model(models, scope["path_params"]["name"]).card)

    @route("GET", "/health")
    async def health(scope: Scope) -> Response:
        """It needs no key, so it names no model and no cause. The log and the metrics do."""
        healthy = all(model.problem is None for model in models)
        return reply({"status": "ok" if healthy else "failed"}, 200 if healthy else 503)

    @route("GET", "/metrics")
    async def show_metrics(scope: Scope) -> Response:
        return metrics.page()

    return app
