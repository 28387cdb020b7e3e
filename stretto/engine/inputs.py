"""A step's inputs as one run of int32 words, so that one copy takes them to the device.

The device buffer starts with each seat's last sampled token. A step finds its tokens by index in that buffer: a token
that the host knows is among the words that it sends, and one that it has not yet read is in its seat.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from stretto.engine.limits import Limits
from stretto.engine.sampler import FILLER, Sampler
from stretto.engine.scheduler import Chunk

T = TypeVar("T")


class Shape(NamedTuple):
    """All that the host must know to launch a step. Steps of one shape can share a CUDA graph."""

    tokens: int
    sequences: int
    decoding: int  # the leading sequences that have one token
    samples: int
    longest_chunk: int
    longest_context: int


class Fields(NamedTuple, Generic[T]):
    known_tokens: T  # [tokens]
    token_sources: T  # [tokens]: indices into the device buffer
    positions: T  # [tokens]
    slots: T  # [tokens]
    query_starts: T  # [sequences]
    query_lengths: T  # [sequences]
    page_starts: T  # [sequences]
    key_lengths: T  # [sequences]
    sample_rows: T  # [samples]
    settings: T  # [samples, words]
    pages: T  # every sequence's page list. It comes last, because its length is not part of the shape


def buffer_size(limits: Limits) -> int:
    """Words that the largest step needs."""
    tokens, sequences = max(limits.step_tokens, limits.batch_size), limits.batch_size
    return sum(_sizes(Shape(tokens, sequences, 0, sequences, 0, 0))) + sequences * limits.pages_for(limits.context)


def view(words: Tensor, shape: Shape) -> Fields[Tensor]:
    sizes = _sizes(shape)
    fields = Fields(*words.split([*sizes, len(words) - sum(sizes)]))
    return fields._replace(settings=fields.settings.view(shape.samples, len(FILLER)))


def pack(chunks: Sequence[Chunk], shape: Shape, sampler: Sampler, limits: Limits) -> list[int]:
    """Rows that `shape` has beyond the chunks are filler, which reads no cache and writes nothing."""
    fields: Fields[list[int]] = Fields(*([] for _ in Fields._fields))
    page_size, every_row_samples = limits.page_size, shape.samples == shape.sequences
    for chunk in chunks:
        request, progress, start, end, samples = chunk
        row = len(fields.positions)
        if start < len(request.tokens):
            fields.known_tokens.extend(request.tokens[start:end])
            fields.token_sources.extend(range(limits.batch_size + row, limits.batch_size + row + end - start))
        else:
            fields.known_tokens.append(0)
            fields.token_sources.append(progress.seat)
        fields.positions.extend(range(start, end))
        for index in range(start // page_size, limits.pages_for(end)):
            first, shift = index * page_size, (progress.pages[index] - index) * page_size
            fields.slots.extend(range(max(start, first) + shift, min(end, first + page_size) + shift))
        fields.query_starts.append(row)
        fields.query_lengths.append(end - start)
        fields.page_starts.append(len(fields.pages))
        fields.key_lengths.append(end)
        fields.pages.extend(progress.pages)
        if samples or every_row_samples:
            fields.sample_rows.append(row + end - start - 1)
            fields.settings.extend(sampler.settings(chunk) if samples else FILLER)
    if len(chunks) < shape.sequences:
        fields.slots.extend([-1] * (shape.tokens - len(fields.slots)))
        fields.settings.extend(FILLER * (shape.samples - len(fields.sample_rows)))
        for column, size in zip(fields[:-1], _sizes(shape), strict=True):
            column.extend([0] * (size - len(column)))
    return list(chain.from_iterable(fields))


def _sizes(shape: Shape) -> list[int]:
    return [*[shape.tokens] * 4, *[shape.sequences] * 4, shape.samples, shape.samples * len(FILLER)]
