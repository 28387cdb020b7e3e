"""The model: packed pieces that the engine drives, and the padded interface that users call on top of them."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stretto.models.batch import Batch, Source
from stretto.models.block import Block
from stretto.models.head import IGNORED_LABEL, Head
from stretto.models.padding import Packed
from stretto.models.parameters import Placement
from stretto.models.spec import Spec, Task
from stretto.models.stack import Cache, Stack


class Output(NamedTuple):
    """Padded as the input was, with zeros at the padding."""

    logits: Tensor | None  # [batch, length, outputs], or [batch, classes]; None for a model with no such head
    loss: Tensor | None
    hidden_states: tuple[Tensor, ...]  # the embeddings and each layer's output, the last one normalised
    pooler_output: Tensor | None
    encoder_hidden_states: tuple[Tensor, ...] | None

    @property
    def last_hidden_state(self) -> Tensor:
        return self.hidden_states[-1]


class Transformer(nn.Module):
    def __init__(self, spec: Spec, placement: Placement, folder: Path | None = None) -> None:
        """`folder` holds the model's tokenizer and its other settings."""
        super().__init__()
        self.spec, self.folder = spec, folder
        self.token_table = placement.parameter(spec.vocabulary, spec.body.input_width) if spec.vocabulary else None
        self.encoder = Stack(spec.encoder, placement) if spec.encoder else None
        self.body = Stack(spec.body, placement)
        self.head = Head(spec.head, spec.body, spec.vocabulary, placement) if spec.head else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def reader(self) -> Stack:
        """The stack that reads the input."""
        return self.body if self.encoder is None else self.encoder

    def logits(self, last_state: Tensor, overlap: bool = False) -> Tensor:
        """The head's fp32 output for the chosen rows of the body's last state."""
        assert self.head is not None
        return self.head(last_state, self.body.final_norm, self.token_table, overlap)

    def cache_source(self, tokens: Tensor, batch: Batch, cache: Cache, slots: Tensor) -> None:
        """Run the encoder, and store each layer's cross-attention keys and values, as far as there are slots."""
        states = self.reader.output(self.reader(tokens, self.token_table, batch))
        page_size = cache[0].keys.shape[2]
        pages, rows = (slots // page_size).long(), (slots % page_size).long()
        for block, layer in zip(self.body.blocks, cache, strict=True):
            assert isinstance(block, Block)
            keys, values = block.source_keys(states)
            layer.keys[pages, :, rows], layer.values[pages, :, rows] = keys[: len(slots)], values[: len(slots)]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        output_hidden_states: bool = True,
    ) -> Output:
        """Inputs are padded on either side, and named and shaped as transformers' are.

        Without `output_hidden_states`, only the last hidden state is kept.
        """
        spec, device = self.spec, self.device
        name, inputs = (
            "pixel_values" if spec.body.patches else "input_ids",
            pixel_values if input_ids is None else input_ids,
        )
        if inputs is None:
            raise ValueError(f"This model needs {name}")
        packed = Packed(name, inputs, attention_mask, token_type_ids, self.reader.spec, spec.vocabulary, device)
        x, output, hidden_states = self._run(self.reader, packed, packed.batch, output_hidden_states)
        encoder_hidden_states = None
        if self.encoder is not None:
            targets = self._shifted(labels) if decoder_input_ids is None else decoder_input_ids
            if len(targets) != len(inputs):
                raise ValueError(f"The decoder has {len(targets)} sequences, but the encoder has {len(inputs)}")
            encoded, encoder_hidden_states = packed.batch, hidden_states
            packed = Packed(
                "decoder_input_ids", targets, decoder_attention_mask, None, spec.body, spec.vocabulary, device
            )
            source = Source(packed.batch.queries, packed.batch.longest, encoded.queries, encoded.longest, output)
            batch = dataclasses.replace(packed.batch, source=source)
            x, _, hidden_states = self._run(self.body, packed, batch, output_hidden_states)

        if self.head is None or spec.task is Task.POOLING:
            if labels is not None:
                raise ValueError("labels were given, but this checkpoint has no head that predicts any")
            pooled = None if self.head is None else self.logits(packed.first_rows(x))
            return Output(None, None, hidden_states, pooled, encoder_hidden_states)
        logits = self.logits(packed.first_rows(x) if self.head.reads_first_row else x)
        loss = None if labels is None else self.head.loss(logits, self._targets(labels, packed))
        logits = logits if self.head.reads_first_row else packed.pad(logits)
        return Output(logits, loss, hidden_states, None, encoder_hidden_states)

    def _run(
        self, stack: Stack, packed: Packed, batch: Batch, keep_all: bool
    ) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """A stack's last state, its output, and its padded hidden states."""
        arguments = (packed.inputs, self.token_table, batch)
        *earlier, last = stack.states(*arguments) if keep_all else [stack(*arguments)]
        output = stack.output(last)
        return last, output, tuple(map(packed.pad, (*earlier, output)))

    def _shifted(self, labels: Tensor | None) -> Tensor:
        """Teacher forcing: the decoder reads the start token, and then each label but the last."""
        if labels is None:
            raise ValueError("An encoder-decoder needs decoder_input_ids or labels")
        assert self.spec.start_token is not None
        shifted = labels.roll(1, -1)
        shifted[..., 0] = self.spec.start_token
        return shifted.masked_fill(shifted == IGNORED_LABEL, self.spec.pad_token)

    def _targets(self, labels: Tensor, packed: Packed) -> Tensor:
        """The label of each row of logits."""
        if self.spec.task is Task.SEQUENCE_CLASS:
            return labels.to(self.device)
        targets = packed.pack("labels", labels)
        if self.spec.task is Task.NEXT_TOKEN and self.encoder is None:
            # Each row predicts the next row's label, unless that row starts a sequence.
            return targets.masked_fill(packed.batch.positions == 0, IGNORED_LABEL).roll(-1)
        return targets
