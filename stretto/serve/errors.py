"""Errors as OpenAI's clients expect them. They retry 408, 409, 429 and 5xx, so bad input never gets one of those."""

import contextlib
import logging
import re
import traceback
from collections.abc import Collection, Iterator
from typing import Any

from stretto.engine.grammar import GrammarError
from stretto.errors import GenerationError

log = logging.getLogger("stretto.serve")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error" if self.status < 500 else None
        return {"error": {"message": str(self), "type": kind or "server_error", "param": self.param, "code": self.code}}


def check_limit(param: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ApiError(400, f"{param} asks for {count} {unit}, but this server's limit is {limit}", param, "over_limit")


@contextlib.contextmanager
def blaming(param: str, others: Collection[str] = ()) -> Iterator[None]:
    """Turn the engine's refusal of an input into a 400 for the first of `others` that it names, or else for `param`."""
    try:
        yield
    except ValueError as error:
        named = (word for word in re.findall(r"\w+_\w+|^\w+", str(error)) if word in others)
        raise ApiError(400, str(error), next(named, param)) from None


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, GrammarError):
        return ApiError(400, str(error), "response_format")
    if isinstance(error, GenerationError):
        log.error("%s", error)
        return ApiError(500, str(error))
    # An unknown error's message might quote a prompt, so only its kind and its place are logged.
    log.error("%s in a request\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"The server failed with {type(error).__name__}")
