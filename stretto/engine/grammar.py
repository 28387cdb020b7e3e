"""Holds a sequence to JSON, or to a JSON schema, with llguidance's masks of the tokens that may come next."""

import functools
import json
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from stretto.engine.text import Tokenizer
from stretto.errors import GenerationError

if TYPE_CHECKING:
    import llguidance

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 1 << 17, 800
# The layout is fixed, since a model that is free to write whitespace may never write anything else.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
}


class GrammarError(GenerationError):
    """A schema turned out too complex to follow."""


def schema_of(response_format: Any) -> str | None:
    """The JSON schema, as text, that one of OpenAI's response formats asks for. Plain text has none."""
    match response_format:
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return '{"type": "object"}'
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}, **rest} if not rest:
            return _bounded(schema)
    raise ValueError(
        'response_format must be {"type": "text"}, {"type": "json_object"} '
        'or {"type": "json_schema", "json_schema": {"schema": {...}}}'
    )


def _bounded(schema: Mapping[str, Any]) -> str:
    """llguidance follows nesting and references by recursion, and overflowing its stack would end the process."""
    deepest, references, places = 0, dict[str, int](), list[tuple[Any, int]]([(schema, 1)])
    while places and deepest <= MAX_SCHEMA_DEPTH:
        value, depth = places.pop()
        deepest = max(deepest, depth)
        if isinstance(value, Mapping) and isinstance(target := value.get("$ref"), str):
            references[target] = max(references.get(target, 0), depth)
        items = value.values() if isinstance(value, Mapping) else value
        places += [(item, depth + 1) for item in items if isinstance(item, Mapping | list | tuple)]
    # A chain of references follows each one once at most, after descending to it.
    if deepest + sum(references.values()) > MAX_SCHEMA_DEPTH:
        raise ValueError(f"response_format has a schema that may nest over {MAX_SCHEMA_DEPTH} levels with its $refs")
    if len(text := json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"response_format has a schema of {len(text)} bytes, but the limit is {MAX_SCHEMA_BYTES}")
    return text


def _first_line(error: str) -> str:
    return error.partition("<backtrace>")[0].strip().partition("\n")[0]


class Grammar:
    """One sequence's place in a grammar. Each mask is computed on another thread, which llguidance lets run freely."""

    def __init__(self, matcher: "llguidance.LLMatcher", mask: Future[bytes], threads: ThreadPoolExecutor) -> None:
        self._matcher, self._threads = matcher, threads
        self.mask = mask  # a bit for each token that may come next

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self.mask, self._threads)

    def push(self, token: int) -> bool:
        """Add a token. True if it completes the value."""
        if not self._matcher.consume_token(token):
            raise GrammarError(f"response_format cannot be followed: {_first_line(self._matcher.get_error())}")
        if self._matcher.is_stopped():
            return True
        self.mask = self._threads.submit(self._matcher.compute_bitmask)
        return False


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_tokens: Collection[int]) -> None:
        try:
            import llguidance
        except ImportError:
            raise ValueError("response_format needs llguidance. Install Stretto with the extra [serve]") from None
        size = max(vocabulary, tokenizer.backend.get_vocab_size())
        try:
            tokens = llguidance.LLTokenizer(tokenizer.backend.to_str(), size, sorted(eos_tokens) or None)
        except ValueError as error:
            raise ValueError(f"response_format cannot be used with this model's tokenizer: {error}") from None
        self._grammar_of = functools.partial(llguidance.LLMatcher.grammar_from_json_schema, overrides=_LAYOUT)
        self._matcher_of = functools.partial(
            llguidance.LLMatcher, tokens, log_level=0, limits=llguidance.LLParserLimits(verbose_errors=False)
        )
        self._threads = ThreadPoolExecutor(thread_name_prefix="stretto-grammar")

    def compile(self, schema: str) -> Grammar:
        matcher, mask = self._matcher_of(self._grammar_of(schema)), Future[bytes]()
        mask.set_result(matcher.compute_bitmask())
        if matcher.is_error():
            reason = _first_line(matcher.get_error())
            raise ValueError(f"response_format has a schema that cannot be enforced: {reason}")
        return Grammar(matcher, mask, self._threads)
