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

    `input_ids`, `inputs` or else the first field gets an `attention_mask`. It may hold tokens or vectors of features.
    """
    if not examples:
        raise ValueError("A batch needs at least one example")
    batch, first = {}, next((name for name in ("input_ids", "inputs") if name in examples[0]), next(iter(examples[0])))
    for name in examples[0]:
        values = [torch.as_tensor(example[name]) for example in examples]
        dtypes = [value.dtype for value in values if value.numel()] or [torch.int64]  # an empty list has no type
        dtype = functools.reduce(torch.promote_types, dtypes)
        values = [value.to(dtype) for value in values]
        filler = IGNORED_LABEL if name == "labels" and not dtype.is_floating_point else 0
        batch[name] = torch.stack(values) if values[0].ndim == 0 else pad_sequence(values, True, filler, side)
        if name == first and "attention_mask" not in examples[0]:
            ones = [torch.ones(len(value), dtype=torch.int64) for value in values]
            batch["attention_mask"] = pad_sequence(ones, True, 0, side)
    return batch


def pack(examples: Sequence[Mapping[str, Sequence[int]]]) -> dict[str, Tensor]:
    """Put the examples end to end in one row with no padding. Each field needs one value for each token.

    The `position_ids` start again at each example, which tells a model not to attend or predict across the joins.
    """
    if not examples:
        raise ValueError("A batch needs at least one example")
    lengths = [len(example["input_ids"]) for example in examples]
    batch = {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}
    for name in examples[0]:
        if [list(torch.as_tensor(example[name]).shape) for example in examples] != [[length] for length in lengths]:
            raise ValueError(f"To be packed, {name} must be as long as input_ids in every example")
        batch[name] = torch.cat([torch.as_tensor(example[name], dtype=torch.int64) for example in examples])[None]
    return batch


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
