"""Renders a conversation with the checkpoint's own template, in Jinja's sandbox."""

import copy
import datetime
import functools
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from stretto.engine.text import Tokenizer
from stretto.errors import CheckpointError
from stretto.models.checkpoint import Files

Message = Mapping[str, Any]


class ChatTemplate:
    """Only the template can write a control token. One that is typed into a message is encoded as plain text."""

    def __init__(self, files: Files, tokenizer: Tokenizer) -> None:
        config = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
        self._tokenizer = tokenizer
        self._template = _compile(_read_source(files, config))
        tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
        self._variables = {
            name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)
        }
        self._control = re.compile("|".join(map(re.escape, tokenizer.control_tokens.values())) or "(?!)")
        self._mark = f"{secrets.randbits(128):039d}"  # breaks up a typed control token; digits survive every filter

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt for the assistant's next turn, for `encode` alone to read."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise ValueError("A conversation must be a list of at least one message")
        given = {**variables, "messages": [_plain_message(index, message) for index, message in enumerate(messages)]}
        try:
            return self._template.render({"add_generation_prompt": True, **self._variables, **self._marked(given)})
        except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
            raise ValueError(f"The chat template refused the conversation: {error}") from error

    def encode(self, rendered: str) -> list[int]:
        encoding = self._tokenizer.backend.encode_batch([rendered], add_special_tokens=False)[0]
        if self._mark not in rendered:
            return encoding.ids
        # Stretches between the template's control tokens are encoded again if they hold a typed one.
        tokens: list[int] = []
        stretch: list[int] = []
        start = 0
        for token, (begin, end) in [*zip(encoding.ids, encoding.offsets, strict=True), (None, (len(rendered), 0))]:
            if token is not None and token not in self._tokenizer.control_tokens:
                stretch.append(token)
                continue
            if self._mark in (text := rendered[start:begin]):
                stretch = self._literal.encode(text.replace(self._mark, ""), add_special_tokens=False).ids
            tokens += stretch if token is None else [*stretch, token]
            stretch, start = [], end
        return tokens

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = copy.deepcopy(self._tokenizer.backend)
        literal.encode_special_tokens = True
        return literal

    def _marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda typed: typed[0][0] + self._mark + typed[0][1:], value)
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        return [self._marked(item) for item in value] if isinstance(value, list | tuple) else value


def _plain_message(index: int, message: Message) -> Message:
    """A message whose content is one string. It may come as a list of text parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"Message {index} must be a dict with a role and a content")
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"The content of message {index} must be a string or a list of text parts")
    return {**message, "content": content}


def _read_source(files: Files, config: Mapping[str, Any]) -> str:
    if "chat_template.jinja" in files:
        return files.text("chat_template.jinja")
    source = config.get("chat_template")
    if isinstance(source, list):
        source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
    if not isinstance(source, str):
        raise ValueError("This checkpoint has no chat template. Use generate, or an instruction-tuned model")
    return source


def _compile(source: str) -> jinja2.Template:
    """Templates are written for transformers, so they get its whitespace rules, filters and functions."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
    # The `generation` block only marks the assistant's tokens for training.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise CheckpointError(f"The chat template cannot be read: {error}") from error
