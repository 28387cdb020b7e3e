"""From what a caller passes as a prompt to checked token ids."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from stretto.engine.chat import ChatTemplate, Message
from stretto.engine.text import Tokenizer
from stretto.models.checkpoint import Files

Prompt = str | Sequence[int]
MAX_CHARACTERS_PER_TOKEN = 256  # far above any real text: past it, a text is refused without being tokenised


def split_inputs(inputs: Any) -> tuple[list[Any], bool]:
    """The inputs of a call, and whether they came as a list. A flat list of ints is one input."""
    inputs = _as_list(inputs)
    is_batch = isinstance(inputs, list | tuple) and not (inputs and isinstance(inputs[0], numbers.Number))
    return list(inputs) if is_batch else [inputs], is_batch


def require_tokenizer(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise ValueError(
            f"{purpose} needs a tokenizer, but the model has no tokenizer.json. Pass token ids, "
            "or write one with transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    return tokenizer


def check_text(text: str, limit: int | None, advice: str) -> str:
    """This and `check_token_ids` raise the end of a sentence. Their callers put the input's name before it."""
    if limit is not None and len(text) > max(limit * MAX_CHARACTERS_PER_TOKEN, 1_000_000):
        raise ValueError(f"has {len(text)} characters, but {advice}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"is not valid Unicode at character {error.start}") from None
    return text


def check_token_ids(tokens: Sequence[Any], vocabulary: int) -> list[int]:
    if set(map(type, tokens)) != {int}:
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, numbers.Integral):
                raise ValueError(f"holds {token!r}, which is not a token id")
        tokens = [int(token) for token in tokens]
    for extreme in (min(tokens), max(tokens)):
        if not 0 <= extreme < vocabulary:
            raise ValueError(f"holds the id {extreme}, outside the vocabulary of {vocabulary}")
    return list(tokens)


class PromptEncoder:
    def __init__(
        self, files: Files, tokenizer: Tokenizer | None, vocabulary: int, context: int, is_source: bool
    ) -> None:
        """A decoder's prompt shares the context with what is generated. An encoder's source has all of it."""
        self._files, self._tokenizer, self._vocabulary = files, tokenizer, vocabulary
        self._longest = context if is_source else context - 1
        self._advice = f"the context limit is {context} tokens"
        self._advice += (
            ". Shorten it, or pass truncate=True" if is_source else ", of which at least one must be left to generate"
        )

    def encode_all(self, prompts: Sequence[Any], numbered: bool, truncate: bool = False) -> list[list[int]]:
        return [self.encode(x, f"Prompt {at}" if numbered else "The prompt", truncate) for at, x in enumerate(prompts)]

    def encode(self, prompt: Any, name: str, truncate: bool = False) -> list[int]:
        prompt = _as_list(prompt)
        if not isinstance(prompt, str | list | tuple | range):
            raise TypeError(f"{name} must be a string or a list of token ids, not {type(prompt).__name__}")
        tokenizer = require_tokenizer(self._tokenizer, "A text prompt") if isinstance(prompt, str) and prompt else None
        try:
            limit = None if truncate else self._longest
            tokens: Any = tokenizer.encode(check_text(str(prompt), limit, self._advice)) if tokenizer else prompt
            if truncate and len(tokens) > self._longest:
                closed = int(self._tokenizer is not None and tokens[-1] in self._tokenizer.control_tokens)
                tokens = [*tokens[: self._longest - closed], *tokens[len(tokens) - closed :]]
            if not tokens:
                raise ValueError("is empty")
            if len(tokens) > self._longest:
                raise ValueError(f"has {len(tokens)} tokens, but {self._advice}")
            return check_token_ids(tokens, self._vocabulary)
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None

    def encode_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        rendered = self._template.render(messages, variables)
        try:
            check_text(rendered, self._longest, self._advice)
        except ValueError as error:
            raise ValueError(f"The conversation {error}") from None
        return self._template.encode(rendered)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        tokenizer = require_tokenizer(self._tokenizer, "Chat")
        return ChatTemplate(self._files, tokenizer)


def _as_list(value: Any) -> Any:
    """Tensors and arrays of ids count as lists."""
    return value.tolist() if hasattr(value, "tolist") else value
