"""What every request passes through: access, limits on size and number, departed clients, and errors."""

import asyncio
import functools
import secrets
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stretto.serve.errors import ApiError, as_api_error
from stretto.serve.metrics import Metrics
from stretto.serve.policy import Policy, is_loopback
from stretto.serve.replies import reply

WRITE_BYTES = 1 << 16  # a longer reply waits here, where it counts as a request, and not in the socket's buffer
CLIENT_LEFT = 499  # nginx's status for it; only the metrics see this
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Guard:
    """ASGI middleware. Endpoints find the body in `scope["body"]`, and are cancelled if their client leaves.

    They leave their name for the metrics in `scope["route_name"]`.
    """

    def __init__(self, app: ASGIApp, policy: Policy, metrics: Metrics) -> None:
        self._app, self._policy, self._metrics = app, policy, metrics
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, status = time.perf_counter(), CLIENT_LEFT

        async def send_in_parts(message: Message) -> None:
            nonlocal status
            status, body = message.get("status", status), message.get("body", b"")
            if len(body) > WRITE_BYTES:
                last = (len(body) - 1) // WRITE_BYTES * WRITE_BYTES
                for at in range(0, last, WRITE_BYTES):
                    await send({**message, "body": body[at : at + WRITE_BYTES], "more_body": True})
                message = {**message, "body": body[last:]}
            await send(message)

        async def watch_client(deadline: asyncio.Timeout) -> None:
            nonlocal status
            while (await receive())["type"] != "http.disconnect":
                pass
            status = CLIENT_LEFT  # a reply that is under way may still run to its end, into the void
            deadline.reschedule(0)

        self._requests += 1
        try:
            self._admit(scope, headers := dict(scope["headers"]))
            scope["body"] = await self._read_body(int(headers.get(b"content-length", 0)), receive)
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch_client(deadline))
                try:
                    await self._app(scope, receive, send_in_parts)
                finally:
                    watcher.cancel()
        except (TimeoutError, ConnectionError):
            status = CLIENT_LEFT
        except asyncio.CancelledError:  # Ray's way to say the same
            status = CLIENT_LEFT
            raise
        except Exception as error:
            refusal = as_api_error(error)
            await reply(refusal.body, refusal.status, _ERROR_HEADERS.get(refusal.status))(scope, receive, send_in_parts)
        finally:
            self._requests -= 1
            self._metrics.count_request(scope.get("route_name", "other"), status, time.perf_counter() - start)

    def _admit(self, scope: Scope, headers: dict[bytes, bytes]) -> None:
        policy = self._policy
        if b"origin" in headers:
            raise ApiError(403, "Requests from web pages are refused")
        # A page whose own name has been pointed at this machine is not cross-origin, but it does give that name.
        if policy.loopback_only and not _names_loopback(headers.get(b"host", b"")):
            raise ApiError(403, "Without an API key, this server answers only to a loopback address or localhost")
        if scope["path"] != "/health" and policy.api_key is not None:
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not secrets.compare_digest(key, policy.api_key.encode()):
                raise ApiError(401, "The API key is missing or wrong", code="invalid_api_key")
        if scope["method"] != "GET" and self._requests > policy.max_requests:
            raise ApiError(429, f"The server already has {policy.max_requests} requests", code="server_busy")

    async def _read_body(self, declared: int, receive: Receive) -> bytes:
        limit, body = self._policy.max_body_bytes, bytearray()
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


@functools.lru_cache(16)
def _names_loopback(host_header: bytes) -> bool:
    host = host_header.decode("latin-1")
    return is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0])
