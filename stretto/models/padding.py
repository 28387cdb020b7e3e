"""Between the padded tensors that users pass and the packed rows that models compute on."""

import dataclasses

import torch
from torch import Tensor

from stretto.models.batch import Batch
from stretto.models.head import check_ids
from stretto.models.spec import StackSpec


class Packed:
    """One stack's checked inputs, with the padding taken out."""

    def __init__(
        self,
        name: str,
        inputs: Tensor,
        mask: Tensor | None,
        token_types: Tensor | None,
        spec: StackSpec,
        vocabulary: int,
        device: torch.device,
    ) -> None:
        self._name = name
        if spec.patches:
            shape = [spec.patches.channels, spec.patches.image_size, spec.patches.image_size]
            if list(inputs.shape[1:]) != shape or not inputs.is_floating_point():
                raise ValueError(f"{name} must be floats [batch, *{shape}], not {inputs.dtype} {list(inputs.shape)}")
            self.mask = torch.ones(len(inputs), spec.context, dtype=torch.bool, device=device)
            self.inputs, self.batch = inputs.to(device), Batch.from_mask(self.mask)
            return
        if inputs.ndim != 2 or inputs.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be integers [batch, length], not {inputs.dtype} {list(inputs.shape)}")
        self.mask = torch.ones_like(inputs, dtype=torch.bool, device=device)
        if mask is not None:
            self.mask = self.pack("attention_mask", mask).view(inputs.shape) != 0
        self.inputs, self.batch = self.pack(name, inputs), Batch.from_mask(self.mask)
        check_ids(name, self.inputs, vocabulary)
        if (
            inputs.shape[1] > spec.context
            and (longest := max(self.batch.queries.lengths.tolist(), default=0)) > spec.context
        ):
            raise ValueError(f"A sequence has {longest} tokens, but the model's limit is {spec.context}")
        if token_types is not None and spec.token_types:
            token_types = self.pack("token_type_ids", token_types)
            check_ids("token_type_ids", token_types, spec.token_types)
            self.batch = dataclasses.replace(self.batch, token_types=token_types)

    def pack(self, name: str, padded: Tensor) -> Tensor:
        if padded.shape != self.mask.shape:
            raise ValueError(f"{name} has shape {list(padded.shape)}, but {self._name} has {list(self.mask.shape)}")
        return padded.to(self.mask.device)[self.mask]

    def pad(self, rows: Tensor) -> Tensor:
        if len(rows) == self.mask.numel():
            return rows.view(*self.mask.shape, rows.shape[1])
        return rows.new_zeros(*self.mask.shape, rows.shape[1]).index_put_((self.mask,), rows)

    def first_rows(self, rows: Tensor) -> Tensor:
        if not self.batch.queries.lengths.all():
            raise ValueError(f"A sequence of {self._name} has no tokens, so it cannot be classified or pooled")
        return rows[self.batch.queries.starts]
