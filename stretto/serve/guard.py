"""What every request passes through: access, limits on size and number, slow and departed clients, and errors."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stretto.serve.errors import ApiError, as_api_error
from stretto.serve.metrics import Metrics
from stretto.serve.policy import Policy, is_loopback
from stretto.serve.replies import reply

WRITE_BYTES = 1 << 16  # a longer reply waits here, where it counts as a request, and not in the socket's buffer
CLIENT_LEFT = 499  # nginx's status for it; only the metrics see this
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Guard:
    """ASGI middleware. Endpoints find the body in `scope["body"]`, and are cancelled if their client leaves."""

    def __init__(self, app: ASGIApp, policy: Policy, metrics: Metrics) -> None:
        self._app, self._policy, self._metrics = app, policy, metrics
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, status = time.perf_counter(), CLIENT_LEFT

        async def send_in_time(message: Message) -> None:
            nonlocal status
            status, body = message.get("status", status), message.get("body", b"")
            last = max(len(body) - 1, 0) // WRITE_BYTES * WRITE_BYTES
            for at in range(0, last, WRITE_BYTES):
                await send_in_time({**message, "body": body[at : at + WRITE_BYTES], "more_body": True})
            async with asyncio.timeout(self._policy.client_timeout):
                await send({**message, "body": body[last:]} if last else message)

        self._requests += 1
        try:
            self._admit(scope, headers := Headers(scope=scope))
            scope["body"] = await self._read_body(headers, receive)
            async with _while_connected(receive):
                await self._app(scope, receive, send_in_time)
        except (TimeoutError, ConnectionError):
            status = CLIENT_LEFT
        except asyncio.CancelledError:  # Ray's way to say the same
            status = CLIENT_LEFT
            raise
        except Exception as error:
            refusal = as_api_error(error)
            await reply(refusal.body, refusal.status, _ERROR_HEADERS.get(refusal.status))(scope, receive, send_in_time)
        finally:
            self._requests -= 1
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.count_request(route, status, time.perf_counter() - start)

    def _admit(self, scope: Scope, headers: Headers) -> None:
        policy = self._policy
        if "origin" in headers:
            raise ApiError(403, "Requests from web pages are refused")
        # A page whose own name has been pointed at this machine is not cross-origin, but it does give that name.
        if policy.loopback_only and not is_loopback(_host_name(headers.get("host", ""))):
            raise ApiError(403, "Without an API key, this server answers only to a loopback address or localhost")
        if scope["path"] != "/health" and policy.api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), policy.api_key.encode()):
                raise ApiError(401, "The API key is missing or wrong", code="invalid_api_key")
        if scope["method"] != "GET" and self._requests > policy.max_requests:
            raise ApiError(429, f"The server already has {policy.max_requests} requests", code="server_busy")

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        limit, declared, body = self._policy.max_body_bytes, int(headers.get("content-length", 0)), bytearray()
        try:
            async with asyncio.timeout(self._policy.client_timeout):
                while max(declared, len(body)) <= limit:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise ConnectionError
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= limit:
                        return bytes(body)
        except TimeoutError:
            raise ApiError(408, f"The body took over {self._policy.client_timeout} seconds to arrive") from None
        raise ApiError(413, f"The body is larger than this server's limit of {limit} bytes", code="over_limit")


@contextlib.asynccontextmanager
async def _while_connected(receive: Receive) -> AsyncIterator[None]:
    """Cancels its block, with a `TimeoutError`, when the client leaves."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    async with asyncio.timeout(None) as deadline:
        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()


def _host_name(header: str) -> str:
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
