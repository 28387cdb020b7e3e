"""The server as a Ray Serve deployment, for more than one GPU or machine. It needs the extra [ray]."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stretto.serve.app import create_app
from stretto.serve.policy import Policy
from stretto.serve.server import load


def application(
    models: str | Sequence[str], replicas: int, gpus: float = 1, policy: Policy | None = None, **engine_options: Any
) -> Any:
    """For `ray.serve.run`. Each replica has `gpus` GPUs and its own copy of every model."""
    policy = policy or Policy()
    if policy.loopback_only:
        raise ValueError(
            "Ray chooses the address, which other machines may reach. "
            "Pass policy=Policy(api_key=...) or Policy(allow_unauthenticated=True)"
        )
    deployment = serve.deployment(
        Replica,
        name="stretto",
        num_replicas=replicas,
        ray_actor_options={"num_gpus": gpus},
        max_ongoing_requests=policy.max_requests,  # Ray's default of 5 would leave the batches nearly empty
        max_queued_requests=policy.max_requests,
        graceful_shutdown_timeout_s=policy.shutdown_timeout,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind([models] if isinstance(models, str) else models, policy, engine_options)


class Replica:
    def __init__(self, names: Sequence[str], policy: Policy, engine_options: dict[str, Any]) -> None:
        self._models = load(names, policy, **engine_options)
        self._app, self._patience = create_app(self._models, policy), policy.client_timeout

    async def __call__(self, request: Request) -> Response:
        return _Handover(self._app, self._patience)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        for model in self._models:
            if model.problem is not None:
                raise RuntimeError(f"{model.name}: {model.problem}")


class _Handover(Response):
    """Ray runs a response as an ASGI app, so this one gives the whole request, still unread, to ours."""

    def __init__(self, app: ASGIApp, patience: float) -> None:
        super().__init__()
        self._app, self._patience = app, patience

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(self._patience):  # the connection is Ray's, so it has no clock of ours
                await send(message)

        await self._app(scope, receive, send_in_time)
