"""Between the padded tensors that users pass and the packed rows that models compute on."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.kernels.attention import Extents
from stretto.models.batch import Batch, Probe
from stretto.models.head import check_ids
from stretto.models.spec import StackSpec


def unpack(rows: Tensor, mask: Tensor, places: Tensor | None) -> Tensor:
    """Rows back at their `places`, the flat indices that a mask, [batch, length], marks. The others are zero."""
    if places is None or len(rows) == mask.numel():
        return rows.view(*mask.shape, *rows.shape[1:])
    return rows.new_zeros(mask.numel(), *rows.shape[1:]).index_copy(0, places, rows).unflatten(0, mask.shape)


class Packed:
    """One stack's checked inputs, with the padding taken out."""

    def __init__(
        self, name: str, inputs: Tensor, mask: Tensor | None, spec: StackSpec, vocabulary: int, device: torch.device
    ) -> None:
        self._name, self._spec = name, spec
        if spec.patches:
            shape = [spec.patches.channels, spec.patches.image_size, spec.patches.image_size]
            if list(inputs.shape[1:]) != shape or not inputs.is_floating_point():
                raise ValueError(f"{name} must be floats [batch, *{shape}], not {inputs.dtype} {list(inputs.shape)}")
        elif inputs.ndim != 2 or inputs.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} must be integers [batch, length], not {inputs.dtype} {list(inputs.shape)}")
        self.mask = torch.ones(
            len(inputs), spec.context if spec.patches else inputs.shape[1], dtype=torch.bool, device=device
        )
        self.places = None
        if mask is not None:
            self.mask = self.pack("attention_mask", mask).view(self.mask.shape) != 0
            self.places = self.mask.flatten().nonzero().flatten()
        self.inputs = inputs.to(device) if spec.patches else self.pack(name, inputs)
        if not spec.patches:
            check_ids(name, self.inputs, vocabulary)
        positions = self.pack("positions", self.mask.cumsum(1, dtype=torch.int32) - 1)  # they skip the padding
        self.batch = Batch(positions, Extents.end_to_end(self.mask.sum(1, dtype=torch.int32)), self.mask.shape[1])

    def complete(
        self, token_types: Tensor | None = None, position_ids: Tensor | None = None, probe: bool = False
    ) -> None:
        """Add the optional inputs to the batch, and check its lengths."""
        batch, context = self.batch, self._spec.context
        if position_ids is not None:
            batch = self._split_at_restarts(self.pack("position_ids", position_ids.expand_as(self.mask)).int())
        if batch.longest > context and (longest := max(batch.queries.lengths.tolist(), default=0)) > context:
            raise ValueError(f"A sequence has {longest} tokens, but the model's limit is {context}")
        if token_types is not None and self._spec.token_types:
            batch = dataclasses.replace(batch, token_types=self.pack("token_type_ids", token_types))
            check_ids("token_type_ids", batch.token_types, self._spec.token_types)  # type: ignore[arg-type]
        if probe:
            columns = self.pack("columns", torch.arange(self.mask.shape[1]).expand_as(self.mask))
            batch = dataclasses.replace(batch, probe=Probe(F.one_hot(columns, self.mask.shape[1]), []))
        self.batch = dataclasses.replace(batch, may_drop=True)

    def pack(self, name: str, padded: Tensor) -> Tensor:
        if padded.shape != self.mask.shape:
            raise ValueError(f"{name} has shape {list(padded.shape)}, but {self._name} has {list(self.mask.shape)}")
        flat = padded.to(self.mask.device).flatten()
        return flat if self.places is None else flat[self.places]

    def pad(self, rows: Tensor) -> Tensor:
        return unpack(rows, self.mask, self.places)

    def pad_weights(self, probe: Probe | None) -> tuple[Tensor, ...] | None:
        """Each layer's attention weights, as [batch, heads, queries, keys]."""
        return tuple(self.pad(weights).transpose(1, 2) for weights in probe.weights) if probe else None

    def _split_at_restarts(self, positions: Tensor) -> Batch:
        follows = (positions == positions.roll(1) + 1) & (self.batch.positions > 0)
        if not (follows | (positions == 0)).all():
            raise ValueError("position_ids must count up from 0, and may only start again from 0")
        starts = (positions == 0).nonzero().flatten().int()
        lengths = starts.diff(append=starts.new_tensor([len(positions)]))
        return Batch(positions, Extents(starts, lengths), max(lengths.tolist(), default=0))
