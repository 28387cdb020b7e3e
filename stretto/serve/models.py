"""The models that a server was started with. A request's `model` is only ever looked up among them."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from stretto.engine import Engine
from stretto.serve.batcher import Batcher
from stretto.serve.errors import ApiError
from stretto.serve.policy import Policy
from stretto.serve.spelling import Spelling
from stretto.serve.stepper import Stepper

FAILURES_IN_A_ROW = 3  # one failed step, such as a batch that ran out of memory, says little about the next
RETRY_SECONDS = 30  # a load balancer sends nothing to a failing server, so no step could ever show that it is well


class Served:
    def __init__(self, name: str, engine: Engine, policy: Policy) -> None:
        self.name, self.engine, self.policy, self.created = name, engine, policy, int(time.time())
        self.spec, self.spelling = engine.model.spec, Spelling(engine.tokenizer)
        self.queued, self._failures, self._failed_at = 0, 0, 0.0
        engine.warm_up()
        if "generate" in engine.tasks:
            # The first grammar indexes the vocabulary, which holds the GIL. A tokenizer that allows none says so later.
            with contextlib.suppress(ValueError):
                engine.submit([0], max_new_tokens=0, response_format={"type": "json_object"})
        self.stepper, self.batcher = Stepper(engine), Batcher()

    @property
    def problem(self) -> str | None:
        failures = max(self.engine.stats().failed_steps, self.batcher.failed_calls)
        if failures != self._failures:
            self._failures, self._failed_at = failures, time.monotonic()
        failing = failures >= FAILURES_IN_A_ROW and time.monotonic() - self._failed_at < RETRY_SECONDS
        return self.stepper.failure or (f"The last {failures} steps failed" if failing else None)

    @property
    def card(self) -> dict[str, Any]:
        limit = {"max_model_len": self.engine.limits.context} if "generate" in self.engine.tasks else {}
        fields = {"id": self.name, "object": "model", "created": self.created, "owned_by": "stretto"}
        return fields | {"tasks": self.engine.tasks} | limit

    @contextlib.contextmanager
    def queueing(self, count: int) -> Iterator[None]:
        """Hold places in the queue for this many sequences or inputs."""
        limit = self.policy.max_queue
        self.stepper.check()
        if count > limit:
            raise ApiError(400, f"The request has {count} sequences, but the queue holds {limit}", code="over_limit")
        if self.queued + count > limit:
            raise ApiError(429, f"The queue has {self.queued} of its {limit} places taken", code="queue_full")
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    def close(self) -> None:
        self.stepper.close()
        self.batcher.close()
        if self.stepper.failure is None:  # closing waits for the device, which would only fail again
            self.engine.close()


def find_model(models: Sequence[Served], name: str | None, task: str | None = None) -> Served:
    """A request need name no model where only one can do its task."""
    able = [model for model in models if task is None or task in model.engine.tasks]
    named = able if name is None else [model for model in models if model.name == name]
    choice = f"This server's models{f' for {task}' if task else ''}: {', '.join(x.name for x in able) or 'none'}"
    if name is not None and not named:
        raise ApiError(404, f"There is no such model. {choice}", "model", "model_not_found")
    if len(named) != 1 or named[0] not in able:
        raise ApiError(400, f"Name a model that can {task}. {choice}", "model")
    return named[0]
