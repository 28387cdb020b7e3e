"""Writes a generation's updates as OpenAI's choices. A whole reply is one update, and a stream is many."""

import abc
from collections.abc import Sequence
from typing import Any

from stretto.engine.generation import Update
from stretto.kernels.sampling import Result
from stretto.serve.spelling import Spelling

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(abc.ABC):
    def __init__(self, index: int, spelling: Spelling, logprobs: bool, token_ids: bool) -> None:
        self._index, self._spelling, self._logprobs, self._token_ids = index, spelling, logprobs, token_ids
        self._is_first = True

    def write(self, update: Update) -> dict[str, Any]:
        choice = {"index": self._index, **self._content(update), "finish_reason": update.finish_reason}
        if self._token_ids:
            choice["token_ids"] = update.token_ids
        self._is_first = False
        return choice

    def shows(self, update: Update) -> bool:
        """Whether there is anything to send. Tokens whose text is held back may leave nothing."""
        return bool(update.text or update.finish_reason or self._logprobs or self._token_ids)

    @abc.abstractmethod
    def _content(self, update: Update) -> dict[str, Any]: ...


class ChatChoice(Choice):
    def __init__(self, index: int, spelling: Spelling, logprobs: bool, token_ids: bool, streamed: bool) -> None:
        super().__init__(index, spelling, logprobs, token_ids)
        self._field = "delta" if streamed else "message"

    def _content(self, update: Update) -> dict[str, Any]:
        message = {"role": "assistant", "content": update.text} if self._is_first else {"content": update.text}
        entries = [
            self._entry(sample.token, sample.logprob)
            | {"top_logprobs": [self._entry(*other) for other in sample.top_logprobs.items()]}
            for sample in update.samples[: len(update.token_ids)]
        ]
        return {self._field: message, "logprobs": {"content": entries} if self._logprobs else None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelled = self._spelling.of(token)
        return {"token": spelled.name, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(spelled.utf8)}


class TextChoice(Choice):
    """Its logprobs cover an echoed prompt, the new tokens and a closing end-of-sequence token."""

    def __init__(
        self, index: int, spelling: Spelling, logprobs: bool, token_ids: bool, echoed: str, prompt: Sequence[int]
    ) -> None:
        """`prompt` is empty unless it is echoed."""
        super().__init__(index, spelling, logprobs, token_ids)
        self._echoed, self._prompt, self._offset = echoed, prompt, len(echoed)

    def _content(self, update: Update) -> dict[str, Any]:
        text = self._echoed + update.text if self._is_first else update.text
        if not self._logprobs:
            return {"text": text, "logprobs": None}
        tokens, offsets = [sample.token for sample in update.samples], []
        samples: list[Result | None] = [*update.samples]
        for token in map(self._spelling.of, tokens):
            offsets.append(self._offset)
            self._offset += 0 if token.is_control else token.characters
        if self._is_first and self._prompt:
            tokens, offsets = [*self._prompt, *tokens], self._prompt_offsets() + offsets
            samples = [None, *update.prompt_samples, *samples]
        logprobs = {
            "tokens": [self._spelling.of(token).name for token in tokens],
            "token_logprobs": [sample and max(sample.logprob, LEAST_LOGPROB) for sample in samples],
            "top_logprobs": [sample and self._alternatives(sample) for sample in samples],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _prompt_offsets(self) -> list[int]:
        """A tokenizer may add control tokens, and a space before the first word. Those take no room in the text."""
        offsets, at = [], 0
        for token in map(self._spelling.of, self._prompt):
            offsets.append(min(at, len(self._echoed)))
            if not self._echoed.startswith(token.name, at) and (token.is_control or token.name.startswith(" ")):
                at += 0 if token.is_control else token.characters - 1
            else:
                at += token.characters
        return offsets

    def _alternatives(self, sample: Result) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that are spelled alike, the likelier is shown."""
        named: dict[str, float] = {}
        for token, logprob in (*sample.top_logprobs.items(), (sample.token, sample.logprob)):
            named.setdefault(self._spelling.of(token).name, max(logprob, LEAST_LOGPROB))
        return named
