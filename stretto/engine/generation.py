"""What a caller holds: a generation under way, and its result."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from stretto.engine.loop import Loop
from stretto.engine.requests import FinishReason, Output, Request


@dataclass(frozen=True)
class Completion:
    text: str  # the new text only; empty if the model has no tokenizer
    token_ids: list[int]  # the new tokens, without a closing end-of-sequence token
    finish_reason: FinishReason
    prompt_tokens: int
    logprobs: list[float] | None = None  # one for each of token_ids
    top_logprobs: list[dict[int, float]] | None = None  # the likeliest token ids at each step, best first
    score: float | None = None  # of a beam search: the sum of logprobs, divided by length ** length_penalty


class Generation(Iterator[str]):
    """A submitted request. Iterate for pieces of text, or call `result`. Dropping it cancels it.

    A beam search has no text to give until it ends.
    """

    def __init__(self, loop: Loop, request: Request, output: Output) -> None:
        self._loop, self._request, self._output = loop, request, output
        self._pieces = output.text.pieces if output.text else []
        self._read = 0

    @property
    def done(self) -> bool:
        return self._request.done

    @property
    def token_ids(self) -> list[int]:
        """The new tokens so far."""
        return list(self._output.token_ids)

    def __next__(self) -> str:
        self._loop.run_until(lambda: self._read < len(self._pieces) or self.done)
        if self._read == len(self._pieces):
            if self._request.error is not None:
                raise self._request.error
            raise StopIteration
        self._read += 1
        return self._pieces[self._read - 1]

    def wait(self, tokens: int) -> None:
        """Run until there are this many new tokens, or the request ends."""
        self._loop.run_until(lambda: len(self._output.token_ids) >= tokens or self.done)

    def result(self) -> Completion:
        """Run to the end. Raises `GenerationError` if the request failed."""
        request, output = self._request, self._output
        self._loop.run_until(lambda: request.done)
        if request.error is not None:
            raise request.error
        assert output.finish_reason is not None
        asked = request.options.logprobs is not None
        return Completion(
            "".join(self._pieces),
            self.token_ids,
            output.finish_reason,
            len(request.source) or request.prompt_length,
            logprobs=[sample.logprob for sample in output.samples] if asked else None,
            top_logprobs=[sample.top_logprobs for sample in output.samples] if asked else None,
            score=output.score,
        )

    def close(self) -> None:
        """Cancel, from any thread, and free the request's pages. `result` then gives what there is, as "cancelled"."""
        self._loop.cancel([self._request])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
