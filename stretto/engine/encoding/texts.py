"""From texts, pairs of texts or token ids to checked items."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tokenizers

from stretto.engine.encoding.runner import Item
from stretto.engine.interrupts import HeldInterrupt
from stretto.engine.prompts import check_text, check_token_ids, require_tokenizer
from stretto.engine.text import Tokenizer
from stretto.errors import InputError

BLOCK = 256  # inputs that are tokenised together, on all cores


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(text, str) for text in value)


class TextReader:
    def __init__(
        self, tokenizer: Tokenizer | None, vocabulary: int, token_types: int, limit: int, keeps_end: bool
    ) -> None:
        self._keeps_end = keeps_end
        self._tokenizer, self._vocabulary, self._token_types, self.limit = tokenizer, vocabulary, token_types, limit

    def items(self, inputs: Sequence[Any], truncate: bool) -> Iterator[Item]:
        """The next block is tokenised on another thread while this one's items are used."""
        if len(inputs) <= BLOCK:
            yield from self._block(inputs, 0, truncate)
            return
        with ThreadPoolExecutor(1) as thread:
            ahead = None
            for start in range(0, len(inputs), BLOCK):
                with HeldInterrupt():  # or it could leave a future locked, and the thread could never end
                    items = ahead.result() if ahead else self._block(inputs, start, truncate)
                    ahead = thread.submit(self._block, inputs, start + BLOCK, truncate)
                yield from items

    def encodings(self, texts: Sequence[Any]) -> list[tokenizers.Encoding]:
        """With offsets and word numbers, which `items` does without."""
        for index, text in enumerate(texts):
            with InputError.naming(index):
                if not isinstance(text, str):
                    raise ValueError(f"must be a string, not {type(text).__name__}")
                self._check_texts([text], truncate=False)
        return require_tokenizer(self._tokenizer, "Text").backend.encode_batch(texts)

    def item(self, index: int, value: Any, truncate: bool) -> Item:
        """`value` is an encoding or token ids."""
        with InputError.naming(index):
            encoding = value if isinstance(value, tokenizers.Encoding) else None
            tokens = encoding.ids if encoding is not None else value.tolist() if hasattr(value, "tolist") else value
            if not isinstance(tokens, list | tuple):
                raise ValueError(
                    f"must be a string, a pair of strings or a list of token ids, not {type(value).__name__}"
                )
            if not tokens:
                raise ValueError("has no tokens")
            if len(tokens) > self.limit and not truncate:
                raise ValueError(f"has {len(tokens)} tokens, but {self._advice}")
            types = (
                encoding.type_ids if encoding is not None and self._token_types > 1 and encoding.n_sequences > 1 else []
            )
            if len(tokens) > self.limit:
                owners = [0] * len(tokens) if encoding is None else encoding.sequence_ids
                kept = _kept(owners[::-1], self.limit)[::-1] if self._keeps_end else _kept(owners, self.limit)
                tokens, types = (list(itertools.compress(values, kept)) for values in (tokens, types))
            return Item(len(tokens), check_token_ids(tokens, self._vocabulary), types)

    def _block(self, inputs: Sequence[Any], start: int, truncate: bool) -> list[Item]:
        block = dict(enumerate(inputs[start : start + BLOCK], start))
        texts = {
            index: x if isinstance(x, str) else tuple(x)
            for index, x in block.items()
            if isinstance(x, str) or is_pair(x)
        }
        for index, text in texts.items():
            with InputError.naming(index):
                self._check_texts([text] if isinstance(text, str) else text, truncate)
        if texts:
            encodings = require_tokenizer(self._tokenizer, "Text").backend.encode_batch_fast(list(texts.values()))
            block.update(zip(texts, encodings, strict=True))
        return [self.item(index, value, truncate) for index, value in block.items()]

    def _check_texts(self, texts: Sequence[str], truncate: bool) -> None:
        for text in texts:
            check_text(text, None if truncate else self.limit, self._advice)

    @property
    def _advice(self) -> str:
        return f"the limit is {self.limit} tokens. Shorten it or, to embed, classify or rerank, ask for truncation"


def _kept(owners: Sequence[int | None], limit: int) -> list[bool]:
    """What survives truncation: special tokens, and the start of each text. Of a pair, the longer is cut first."""
    counts, room = [owners.count(0), owners.count(1)], limit - owners.count(None)
    shorter = int(counts[0] > counts[1])
    counts[shorter] = min(counts[shorter], room // 2)
    counts[1 - shorter] = room - counts[shorter]
    places = [itertools.count(), itertools.count()]
    return [owner is None or next(places[owner]) < counts[owner] for owner in owners]
