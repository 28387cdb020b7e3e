"""The model: a packed forward that the engine drives, and the padded interface that users call on top of it."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto.kernels.embedding import embed
from stretto.kernels.linear import linear
from stretto.kernels.norm import normalize
from stretto.kernels.paged_attention import CacheLayer
from stretto.models.batch import Batch
from stretto.models.block import Block
from stretto.models.parameters import Normalization, Placement
from stretto.models.spec import Spec

IGNORED_LABEL = -100


class Output(NamedTuple):
    """Padded as the input was, with zeros at the padding."""

    logits: Tensor | None  # [batch, length, vocabulary]; None for a model with no head
    loss: Tensor | None
    hidden_states: tuple[Tensor, ...] | None  # the embeddings and each layer's output, the last one normalised


class Transformer(nn.Module):
    rope_bits: Tensor | None

    def __init__(self, spec: Spec, placement: Placement, folder: Path | None = None) -> None:
        """`folder` holds the model's tokenizer and generation config."""
        super().__init__()
        self.spec, self.folder = spec, folder
        self.token_table = placement.parameter(spec.vocabulary, spec.width)
        self.position_table = None if spec.rope else placement.parameter(spec.context, spec.width)
        self.blocks = nn.ModuleList(Block(spec, layer, placement) for layer in spec.layers)
        self.final_norm = Normalization(spec.width, spec.norm_eps, spec.centered_norm, placement)
        self.head = placement.parameter(spec.vocabulary, spec.width) if spec.has_head and not spec.tied_head else None
        # Kept as integers, so that casting the model to 16 bits does not round the fp32 table.
        rope_bits = spec.rope.table(placement.device).view(torch.int32) if spec.rope else None
        self.register_buffer("rope_bits", rope_bits, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.token_table.device

    @property
    def dtype(self) -> torch.dtype:
        return self.token_table.dtype

    def states(self, tokens: Tensor, batch: Batch, cache: Sequence[CacheLayer] | None = None) -> Iterator[Tensor]:
        """The embeddings and then each layer's output, as [tokens, width]. No device value is read on the host."""
        rope_table = None if self.rope_bits is None else self.rope_bits.view(torch.float32)
        x = embed(tokens, self.token_table, batch.positions, self.position_table)
        yield x
        for index, block in enumerate(self.blocks):
            x = block(x, batch, rope_table, None if cache is None else cache[index])
            yield x

    def last_state(self, tokens: Tensor, batch: Batch, cache: Sequence[CacheLayer] | None = None) -> Tensor:
        return deque(self.states(tokens, batch, cache), maxlen=1)[0]

    def logits(self, x: Tensor, overlap: bool = False) -> Tensor:
        """fp32 logits for the chosen rows of the last state."""
        weight = self.token_table if self.head is None else self.head
        return linear(x, weight, norm=self.final_norm.value, float_output=True, overlap=overlap)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        output_hidden_states: bool = True,
    ) -> Output:
        """input_ids: [batch, length], padded on either side. The loss is next-token cross-entropy on `labels`."""
        mask = self._check(input_ids, attention_mask, labels)
        tokens, batch = input_ids.to(self.device)[mask], Batch.from_mask(mask)
        self._check_ids("input_ids", tokens)

        def padded(x: Tensor) -> Tensor:
            if len(x) == mask.numel():
                return x.view(*mask.shape, x.shape[1])
            return x.new_zeros(*mask.shape, x.shape[1]).index_put_((mask,), x)

        hidden_states = loss = logits = None
        if output_hidden_states:
            *earlier, x = self.states(tokens, batch)
            hidden_states = tuple(map(padded, (*earlier, normalize(x, self.final_norm.value))))
        else:
            x = self.last_state(tokens, batch)
        if self.spec.has_head:
            logits = self.logits(x)
            if labels is not None:
                # Each row predicts the next row's label, unless that row starts a sequence.
                targets = labels.to(self.device, torch.int64)[mask].masked_fill(batch.positions == 0, IGNORED_LABEL)
                self._check_ids("labels", targets[targets != IGNORED_LABEL])
                loss = F.cross_entropy(logits, targets.roll(-1), ignore_index=IGNORED_LABEL)
            logits = padded(logits)
        return Output(logits, loss, hidden_states)

    def _check(self, input_ids: Tensor, attention_mask: Tensor | None, labels: Tensor | None) -> Tensor:
        """Check the padded inputs, and return the mask of real tokens."""
        if input_ids.ndim != 2 or input_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"input_ids must be integers [batch, length], not {input_ids.dtype} {list(input_ids.shape)}"
            )
        for name, tensor in (("attention_mask", attention_mask), ("labels", labels)):
            if tensor is not None and tensor.shape != input_ids.shape:
                raise ValueError(f"{name} has shape {list(tensor.shape)}, but input_ids has {list(input_ids.shape)}")
        if labels is not None and not self.spec.has_head:
            raise ValueError("labels were given, but this checkpoint has no language-model head")
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).to(self.device) != 0
        if mask.shape[1] > self.spec.context and len(mask) and (longest := int(mask.sum(1).max())) > self.spec.context:
            raise ValueError(f"A sequence has {longest} tokens, but the model's limit is {self.spec.context}")
        return mask

    def _check_ids(self, name: str, ids: Tensor) -> None:
        outside = ids[(ids < 0) | (ids >= self.spec.vocabulary)]
        if len(outside):
            raise ValueError(f"{name} holds the id {int(outside[0])}, outside the vocabulary of {self.spec.vocabulary}")
