"""JSON replies, whole or as server-sent events."""

import contextlib
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stretto.serve.errors import as_api_error

DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would gather the stream
]


def reply(body: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def list_reply(fields: Mapping[str, Any], name: str, items: Iterable[Any]) -> Response:
    """`fields`, and a list. Its items are written one by one, since a call to the encoder keeps the GIL throughout."""
    opening = to_json({**fields, name: []}).removesuffix(b"]}")
    return Response(b"".join([opening, b",".join(map(to_json, items)), b"]}"]), media_type="application/json")


def event(body: Mapping[str, Any]) -> bytes:
    return b"data: %b\n\n" % to_json(body)


class EventStream:
    """Sends each of `writes`, the last of which ends in `DONE`, or else an error. It always closes `resources`."""

    def __init__(self, writes: AsyncGenerator[bytes, None], resources: contextlib.ExitStack) -> None:
        self._writes, self._resources = writes, resources

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._resources:
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            async with contextlib.aclosing(self._writes):
                try:
                    while not (write := await anext(self._writes)).endswith(DONE):
                        await send({"type": "http.response.body", "body": write, "more_body": True})
                except TimeoutError:
                    raise  # the client has stopped reading
                except Exception as error:
                    write = event(as_api_error(error).body)
            await send({"type": "http.response.body", "body": write})
