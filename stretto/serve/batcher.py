"""Runs a model's encoding calls on one thread. Those that arrive while it is busy share its next batch."""

import asyncio
import threading
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from stretto.errors import GenerationError

SHARED_INPUTS = 256  # the engine checks this many before it runs any, so one request's bad input wastes little


class Call(NamedTuple):
    run: Callable[[list[Any]], Sequence[Any]]  # gives a result for each input
    inputs: list[Any]
    kind: Hashable  # calls of one kind may be run as one. None shares with no other
    results: Future[Sequence[Any]]


class Batcher:
    def __init__(self) -> None:
        self.failed_calls = 0  # since the last one that succeeded
        self._waiting: deque[Call] = deque()
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "stretto-batcher")

    async def call(self, run: Callable[[list[Any]], Sequence[Any]], inputs: list[Any], kind: Hashable) -> Sequence[Any]:
        call = Call(run, inputs, kind, Future())
        with self._lock:
            self._waiting.append(call)
        self._thread.submit(lambda: self._run(self._take()))
        try:
            return await asyncio.wrap_future(call.results)
        except asyncio.CancelledError:
            with self._lock:
                self._waiting = deque(other for other in self._waiting if other is not call)
            raise

    def close(self) -> None:
        self._thread.shutdown()

    def _take(self) -> list[Call]:
        """The oldest call, and those right behind it that can share its batch."""
        calls: list[Call] = []
        room = SHARED_INPUTS
        with self._lock:
            while self._waiting:
                call = self._waiting[0]
                if calls and (call.kind is None or call.kind != calls[0].kind or len(call.inputs) > room):
                    break
                if self._waiting.popleft().results.set_running_or_notify_cancel():
                    calls.append(call)
                    room -= len(call.inputs)
        return calls

    def _run(self, calls: list[Call]) -> None:
        if not calls:
            return
        try:
            results = calls[0].run([each for call in calls for each in call.inputs])
        except BaseException as error:  # a panic in a Rust library is not an Exception
            traceback.clear_frames(error.__traceback__)  # they hold tensors, and memory may be what ran out
            if len(calls) > 1:  # alone, each gets its own results or its own error
                for call in calls:
                    self._run([call])
            else:
                self.failed_calls += not isinstance(error, ValueError | GenerationError)  # those are the input's own
                calls[0].results.set_exception(error if isinstance(error, Exception) else RuntimeError(error))
            return
        self.failed_calls, start = 0, 0
        for call in calls:
            call.results.set_result(results[start : start + len(call.inputs)])
            start += len(call.inputs)
