"""From what a caller passes as a prompt to checked token ids."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stretto.engine.chat import ChatTemplate, Message
from stretto.engine.text import Tokenizer

Prompt = str | Sequence[int]
MAX_CHARACTERS_PER_TOKEN = 256  # far above any real text: past it, a prompt is refused without being tokenised


def split_prompts(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts of a call, and whether they came as a list. A flat list of ints is one prompt."""
    prompts = _as_list(prompts)
    is_batch = isinstance(prompts, list | tuple) and not (prompts and isinstance(prompts[0], numbers.Number))
    return list(prompts) if is_batch else [prompts], is_batch


class PromptEncoder:
    def __init__(self, folder: Path | None, vocabulary: int, context: int) -> None:
        self._folder, self._vocabulary, self._context = folder, vocabulary, context
        file = folder and folder / "tokenizer.json"
        self.tokenizer = Tokenizer(file) if file and file.is_file() else None

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer, but the model has no tokenizer.json. Work with token ids")
        return self.tokenizer

    def encode(self, prompt: Any, name: str) -> list[int]:
        prompt = _as_list(prompt)
        if not isinstance(prompt, str | list | tuple | range):
            raise TypeError(f"{name} must be a string or a list of token ids, not {type(prompt).__name__}")
        if isinstance(prompt, str) and prompt:
            prompt = self.require_tokenizer("A text prompt").encode(self._checked_text(prompt, name))
        if not prompt:
            raise ValueError(f"{name} is empty")
        if len(prompt) >= self._context:
            raise ValueError(f"{name} has {len(prompt)} tokens, but {self._limit}")
        for token in prompt:
            if type(token) is not int and (isinstance(token, bool) or not isinstance(token, numbers.Integral)):
                raise TypeError(f"{name} holds {token!r}, which is not a token id")
            if not 0 <= int(token) < self._vocabulary:
                raise ValueError(f"{name} holds the id {token}, outside the vocabulary of {self._vocabulary}")
        return list(map(int, prompt))

    def encode_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        return self._template.encode(self._checked_text(self._template.render(messages, variables), "The conversation"))

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        tokenizer = self.require_tokenizer("Chat")
        assert self._folder is not None
        return ChatTemplate(self._folder, tokenizer)

    @property
    def _limit(self) -> str:
        return f"the context limit is {self._context} tokens, of which at least one must be left to generate"

    def _checked_text(self, text: str, name: str) -> str:
        if len(text) > max(self._context * MAX_CHARACTERS_PER_TOKEN, 1_000_000):
            raise ValueError(f"{name} has {len(text)} characters, but {self._limit}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode at character {error.start}") from None
        return text


def _as_list(value: Any) -> Any:
    """Tensors and arrays of ids count as lists."""
    return value.tolist() if hasattr(value, "tolist") else value
