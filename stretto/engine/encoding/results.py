"""What the encoding tasks give back."""

import statistics
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers


@dataclass(frozen=True)
class Prediction:
    label: str  # a class's name, or the text of a token that fills a mask
    score: float
    id: int


@dataclass(frozen=True)
class Ranked:
    index: int  # in the list of documents
    score: float
    document: str


@dataclass(frozen=True)
class Tag:
    label: str
    score: float  # the mean over its words
    text: str
    start: int  # `text` is the input's characters from `start` up to `end`
    end: int


def tags_of(text: str, encoding: tokenizers.Encoding, labels: Sequence[str], scores: Sequence[float]) -> list[Tag]:
    """A word takes its first token's label. Words labelled O are dropped, and I-X or E-X continues an X before it."""
    words: list[tuple[str, float, int, int]] = []
    last_word = None
    for word, (start, end), label, score in zip(encoding.word_ids, encoding.offsets, labels, scores, strict=True):
        if word is None or not text[start:end].strip():
            continue
        start = end - len(text[start:end].lstrip())  # some tokenizers count the space before a word
        # SentencePiece divides words at spaces only, so punctuation has to divide them here.
        if word == last_word and (start < words[-1][3] or not any(map(_is_punctuation, text[start - 1 : start + 1]))):
            words[-1] = (*words[-1][:3], end)
        else:
            words.append((label, score, start, end))
        last_word = word

    spans: list[tuple[str, list[tuple[float, int, int]]]] = []
    open_kind = None
    for label, score, start, end in words:
        mark, kind = (label[0], label[2:]) if label[:2] in ("B-", "I-", "E-", "S-") else (None, label)
        if mark in ("I", "E") and kind == open_kind:
            spans[-1][1].append((score, start, end))
        elif label != "O":
            spans.append((kind, [(score, start, end)]))
        open_kind = kind if mark in ("B", "I") else None
    return [
        Tag(
            kind,
            statistics.fmean(score for score, _, _ in parts),
            text[parts[0][1] : parts[-1][2]],
            parts[0][1],
            parts[-1][2],
        )
        for kind, parts in spans
    ]


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")
