"""Collate functions. Each gives keyword arguments for a model."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stretto.models.head import IGNORED_LABEL


def pad(examples: Sequence[Mapping[str, Any]], *, side: str = "right") -> dict[str, Tensor]:
    """Pad each field to its longest, with -100 for integer `labels` and zeros otherwise. Scalars are stacked.

    `input_ids`, `inputs` or else the first sequence gets an `attention_mask`. It may hold tokens or feature vectors.
    """
    fields = _fields(examples)
    sequences = [name for name, values in fields.items() if values[0].ndim]
    masked = next((name for name in ("input_ids", "inputs", *sequences) if name in sequences), None)
    batch = {}
    for name, values in fields.items():
        for value in values:
            if (value.ndim, value.shape[1:]) != (values[0].ndim, values[0].shape[1:]):
                shapes = f"{list(values[0].shape)} and {list(value.shape)}"
                raise ValueError(f"The examples' {name} may differ only in length, but have the shapes {shapes}")
        filler = IGNORED_LABEL if name == "labels" and values[0].dtype == torch.int64 else 0
        batch[name] = pad_sequence(values, True, filler, side) if name in sequences else torch.stack(values)
        if name == masked and "attention_mask" not in fields:
            ones = [torch.ones(len(value), dtype=torch.int64) for value in values]
            batch["attention_mask"] = pad_sequence(ones, True, 0, side)
    return batch


def pack(examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Put the examples end to end in one row with no padding. Each field needs one value for each token.

    The `position_ids` start again at each example, which tells a model not to attend or predict across the joins.
    """
    fields = _fields(examples)
    if "input_ids" not in fields:
        raise ValueError(f"To be packed, examples need input_ids, but they have {', '.join(fields)}")
    lengths = [tokens.numel() for tokens in fields["input_ids"]]
    batch = {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}
    for name, values in fields.items():
        if [value.shape for value in values] != [(length,) for length in lengths]:
            raise ValueError(f"To be packed, {name} must be as long as input_ids in every example")
        row = torch.cat(values)[None]
        batch[name] = row if row.is_floating_point() else row.long()
    return batch


def _fields(examples: Sequence[Mapping[str, Any]]) -> dict[str, list[Tensor]]:
    if not examples:
        raise ValueError("A batch needs at least one example")
    for index, example in enumerate(examples):
        if example.keys() != examples[0].keys():
            raise ValueError(f"Example {index} has the fields {list(example)}, but example 0 has {list(examples[0])}")
    return {name: _tensors(name, [example[name] for example in examples]) for name in examples[0]}


def _tensors(name: str, values: list[Any]) -> list[Tensor]:
    """In one dtype. Integer labels become int64, which losses take and which can hold the ignored label."""
    try:
        tensors = [torch.as_tensor(value) for value in values]
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"The field {name} cannot be made a tensor: {error}") from None
    dtypes = [x.dtype for x in tensors if x.numel()] or [torch.int64]  # an empty list has no type
    dtype = functools.reduce(torch.promote_types, dtypes)
    if name == "labels" and not dtype.is_floating_point and dtype != torch.bool:
        dtype = torch.int64
    return [x.to(dtype) for x in tensors]


def mask_tokens(
    batch: Mapping[str, Tensor],
    mask_token: int,
    vocabulary: int,
    *,
    special_tokens: Collection[int] = (),
    probability: float = 0.15,
    generator: torch.Generator | None = None,
) -> dict[str, Tensor]:
    """BERT's corruption of a collated batch, with `labels` for the chosen tokens only. At least one is chosen.

    Of those, 80% become the mask token, 10% a random token, and 10% stay. Padding and special tokens are never chosen.
    """
    if not 0 < probability <= 1:
        raise ValueError(f"probability must be above 0 and at most 1, not {probability}")
    tokens = batch["input_ids"]
    eligible = ~torch.isin(tokens, tokens.new_tensor(list(special_tokens)))
    if "attention_mask" in batch:
        eligible &= batch["attention_mask"] != 0
    luck, fate = torch.rand(2, *tokens.shape, generator=generator, device=tokens.device)
    luck = luck.masked_fill(~eligible, 2)
    chosen = eligible & (luck <= luck.min().clamp(min=probability))
    replacements = torch.randint(vocabulary, tokens.shape, generator=generator, device=tokens.device)
    corrupted = torch.where(fate < 0.8, mask_token, torch.where(fate < 0.9, replacements, tokens))
    return {**batch, "input_ids": corrupted.where(chosen, tokens), "labels": tokens.masked_fill(~chosen, IGNORED_LABEL)}
