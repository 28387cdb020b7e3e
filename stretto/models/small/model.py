"""An embedding if the inputs are tokens, an encoder, and a head."""

import os
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stretto.models.head import check_ids
from stretto.models.saving import gathered, write_checkpoint
from stretto.models.small import losses
from stretto.models.small.config import Config
from stretto.models.small.encoders import ENCODERS, AutoEncoder, Recurrent, State, TemporalConvolution
from stretto.models.small.padding import Padding


class Output(NamedTuple):
    logits: Tensor  # fp32 [batch, outputs], or [batch, length, outputs] padded as the input was, with zeros
    loss: Tensor | None


class Model(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocabulary, config.input_width) if config.vocabulary else None
        self.input_dropout = nn.Dropout(config.input_dropout)
        self.dropout = nn.Dropout(0.0 if config.encoder == "tcn" else config.dropout)  # a TCN's blocks end in their own
        self.encoder = ENCODERS[config.encoder](config)
        self.head = nn.Linear(config.state_width, config.outputs)
        if self.embedding is not None:
            nn.init.normal_(self.embedding.weight, std=0.1)  # at torch's 1, a rare token stays mostly noise

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.head.weight.dtype

    def forward(self, inputs: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None) -> Output:
        """`attention_mask`, [batch, length], is zero at the padding, which may lie anywhere and hold anything."""
        config = self.config
        inputs = self._checked(inputs)
        padding = None if attention_mask is None else self._padding(attention_mask, inputs)
        if labels is not None:
            labels = losses.checked_labels(config, labels, inputs, padding)
        x = self._embed(inputs if padding is None else padding.align(inputs))
        if padding is not None and self.embedding is not None:
            x = x * padding.live[..., None]
        logits = self._logits(self.encoder(x, None if padding is None else padding.lengths))
        loss = None if labels is None else losses.loss(config, logits, labels, padding)
        return Output(logits if padding is None or config.head == "sequence" else padding.restore(logits), loss)

    def step(self, inputs: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """The logits at each of a stream's next elements, and the state to pass with the elements after them."""
        if not isinstance(self.encoder, Recurrent | TemporalConvolution) or self.config.bidirectional:
            raise ValueError("Only a tcn, or a recurrent encoder with one direction, can run on a stream")
        y, state = self.encoder.step(self._embed(self._checked(inputs)), state)
        return self._logits(y), state

    def code(self, inputs: Tensor) -> Tensor:
        """An auto-encoder's [batch, code_size]."""
        if not isinstance(self.encoder, AutoEncoder):
            raise ValueError(f"Only an autoencoder has a code, and this model's encoder is {self.config.encoder}")
        return self.encoder.code(self._checked(inputs))

    def transcribe(self, inputs: Tensor, attention_mask: Tensor | None = None) -> list[list[int]]:
        """A CTC head's labels: the likeliest class of each element, less repeats and then blanks."""
        if self.config.head != "ctc":
            raise ValueError(f"Only a ctc head transcribes, and this model's head is {self.config.head}")
        with torch.no_grad():
            paths = self(inputs, attention_mask).logits.argmax(2).cpu()
        masks = torch.ones_like(paths) if attention_mask is None else attention_mask.cpu()
        merged = (path[mask != 0].unique_consecutive() for path, mask in zip(paths, masks, strict=True))
        return [path[path != losses.BLANK].tolist() for path in merged]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json and model.safetensors. An interrupted save leaves no file half written."""
        if (state := gathered(self)) is not None:
            write_checkpoint(folder, self.config.to_json(), state)

    def _checked(self, inputs: Tensor) -> Tensor:
        """The inputs on the model's device, and if they are real values, in its dtype."""
        config = self.config
        if config.vocabulary:
            wanted = "integers [batch, length] or [batch, length, ids]"
            fits = inputs.ndim in (2, 3) and inputs.dtype in (torch.int32, torch.int64)
        else:
            shapes: dict[str, list[object]] = {
                "conv_pool_2d": ["batch", config.features, "height", "width"],
                "autoencoder": ["batch", config.features],
            }
            shape = shapes.get(config.encoder, ["batch", "length", config.features])
            wanted = f"floats [{', '.join(map(str, shape))}]"
            fits = inputs.is_floating_point() and inputs.ndim == len(shape)
            fits = fits and inputs.shape[shape.index(config.features)] == config.features
        if not fits or not inputs.numel():
            raise ValueError(f"inputs must be {wanted} and not empty, but are {inputs.dtype} {list(inputs.shape)}")
        return inputs.to(self.device, None if config.vocabulary else self.dtype)

    def _padding(self, mask: Tensor, inputs: Tensor) -> Padding:
        if not self.config.reads_sequences:
            raise ValueError(f"The {self.config.encoder} encoder reads no sequences, so it takes no attention_mask")
        if mask.shape != inputs.shape[:2]:
            raise ValueError(f"attention_mask has shape {list(mask.shape)}, but inputs has {list(inputs.shape)}")
        if self.config.head == "sequence" and not mask.any(1).all():
            raise ValueError("A sequence of inputs has no elements, so nothing can be predicted of it")
        return Padding(mask.to(self.device) != 0)

    def _embed(self, inputs: Tensor) -> Tensor:
        """An element with several ids, such as a word and its suffix, gets the sum of their embeddings."""
        if self.embedding is None:
            return self.input_dropout(inputs)
        check_ids("inputs", inputs, self.config.vocabulary)
        x = self.embedding(inputs)
        return self.input_dropout(x if inputs.ndim == 2 else x.sum(2))

    def _logits(self, states: Tensor) -> Tensor:
        return self.head(self.dropout(states)).float()
