"""What a caller holds: a generation under way, and its result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from stretto.engine.loop import Loop
from stretto.engine.requests import FinishReason, Output, Request
from stretto.kernels.sampling import Result


@dataclass(frozen=True)
class Completion:
    text: str  # the new text only; empty if the model has no tokenizer
    token_ids: list[int]  # the new tokens, without a closing end-of-sequence token
    finish_reason: FinishReason
    prompt_tokens: int
    logprobs: list[float] | None = None  # one for each of token_ids
    top_logprobs: list[dict[int, float]] | None = None  # the likeliest token ids at each step, best first
    score: float | None = None  # of a beam search: the sum of logprobs, divided by length ** length_penalty
    eos_logprob: float | None = None  # of a closing end-of-sequence token, where logprobs were asked for
    prompt_logprobs: list[float] | None = None  # one for each token of the prompt but the first
    prompt_top_logprobs: list[dict[int, float]] | None = None
    accepted_draft_tokens: int = field(default=0, compare=False)  # those of token_ids that speculation guessed


class Update(NamedTuple):
    """What a generation has gained since it was last polled."""

    text: str
    token_ids: list[int]
    samples: list[Result]  # with `logprobs`: one a token, and then one for a closing end-of-sequence token
    prompt_samples: list[Result]  # with `prompt_logprobs`: all of them, in the first update
    finish_reason: FinishReason | None


class Generation(Iterator[str]):
    """A submitted request. Iterate for pieces of text, or call `result`. Dropping it cancels it.

    A beam search has no text to give until it ends.
    """

    def __init__(self, loop: Loop, request: Request, output: Output) -> None:
        self._loop, self._request, self._output = loop, request, output
        self._pieces = output.text.pieces if output.text else []
        self._read = self._polled = 0  # pieces and tokens that the caller has had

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

    @property
    def has_update(self) -> bool:
        return self.done or self._polled < len(self._output.token_ids) or self._read < len(self._pieces)

    def poll(self) -> Update | None:
        """What is new. It neither steps the engine nor waits. Raises `GenerationError` if the request failed."""
        if not self.has_update:
            return None
        request, output, start = self._request, self._output, self._polled
        done = request.done  # read first: another thread may be adding to the rest
        if request.error is not None:
            raise request.error
        pieces, token_ids = self._pieces[self._read :], output.token_ids[start:]
        self._read, self._polled = self._read + len(pieces), start + len(token_ids)
        return Update(
            "".join(pieces),
            token_ids,
            output.samples[start : None if done else self._polled],
            [] if start else request.prompt_samples,
            output.finish_reason if done else None,
        )

    def listen(self, listener: Callable[[bool], None]) -> None:
        """Have the stepping thread call `listener(False)` after each token, and `listener(True)` at the end.

        It must return at once. A search's beams share one listener.
        """
        self._request.listener = listener
        if self.done:
            self._request.listener = None

    def result(self) -> Completion:
        """Run to the end. Raises `GenerationError` if the request failed."""
        request, output = self._request, self._output
        self._loop.run_until(lambda: request.done)
        if request.error is not None:
            raise request.error
        assert output.finish_reason is not None
        asked, scored = request.options.logprobs is not None, request.options.prompt_logprobs is not None
        samples, closing = output.samples[: len(output.token_ids)], output.samples[len(output.token_ids) :]
        return Completion(
            "".join(self._pieces),
            self.token_ids,
            output.finish_reason,
            len(request.source) or request.prompt_length,
            logprobs=[sample.logprob for sample in samples] if asked else None,
            top_logprobs=[sample.top_logprobs for sample in samples] if asked else None,
            score=output.score,
            eos_logprob=closing[0].logprob if closing else None,
            prompt_logprobs=[sample.logprob for sample in request.prompt_samples] if scored else None,
            prompt_top_logprobs=[sample.top_logprobs for sample in request.prompt_samples] if scored else None,
            accepted_draft_tokens=output.accepted_draft_tokens,
        )

    def close(self) -> None:
        """Cancel, from any thread, and free the request's pages. `result` then gives what there is, as "cancelled"."""
        self._loop.cancel([self._request])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_request"):  # Ctrl-C may have cut __init__ short
            self.close()
