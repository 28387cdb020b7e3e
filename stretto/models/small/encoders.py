"""The bodies of the small models.

Each is called with x: [batch, length, inputs], whose sequences start at 0 and are followed by zeros, and with their
lengths, or None if all are whole. It gives a state for each element, or for the whole where the head wants that.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto.models.small.config import Config
from stretto.nn.convolution import Conv1d
from stretto.nn.recurrent import GRU, LSTM, RNN

State = tuple[Tensor, ...]  # all that a stream has to keep. The batch is each tensor's first dimension


class Recurrent(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.layers = {"lstm": LSTM, "gru": GRU, "rnn": RNN}[config.encoder](
            config.input_width, config.width, config.layers,
            batch_first=True, dropout=config.dropout if config.layers > 1 else 0.0, bidirectional=config.bidirectional,
        )  # fmt: skip
        if config.memory_span:
            self._lengthen_memories()

    @torch.no_grad()
    def _lengthen_memories(self) -> None:
        """Tallec and Ollivier's chrono initialisation: each unit forgets over its own span, drawn uniformly."""
        for name, bias in self.layers.named_parameters():
            if name.startswith("bias_ih"):
                gates = bias.view(-1, self.config.width)
                gates[1].uniform_(1, self.config.memory_span - 1).log_()  # LSTM's forget gate, and GRU's update gate
                if self.config.encoder == "lstm":
                    gates[0] = -gates[1]

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        config = self.config
        # Padding only follows a sequence, so a forward pass need not know of it.
        y = self.layers(x, lengths=lengths if config.bidirectional else None)[0]
        if config.head != "sequence":
            return y
        last = _last(y[..., : config.width], lengths)
        return torch.cat([last, y[:, 0, config.width :]], 1) if config.bidirectional else last

    def step(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        is_lstm = self.config.encoder == "lstm"
        before: Any = state and tuple(each.transpose(0, 1).contiguous() for each in state)
        y, after = self.layers(x, before if is_lstm or before is None else before[0])
        return y, tuple(each.transpose(0, 1) for each in (after if is_lstm else [after]))


class TemporalBlock(nn.Module):
    """Bai, Kolter and Koltun's block: relu(x + second(first(x))), each convolution with its ReLU and dropout."""

    def __init__(self, config: Config, dilation: int) -> None:
        super().__init__()
        shape = config.width, config.width, config.kernel_size
        self.first, self.second = (
            Conv1d(*shape, dilation=dilation, causal=True, activation="relu", keep_layout=True) for _ in range(2)
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.dropout.p:
            return (x + self.dropout(self.second(self.dropout(self.first(x))))).relu()
        return self.second(self.first(x), residual=x).relu()  # with no dropout in the way, the sum is fused too

    def step(self, x: Tensor, first: Tensor | None, second: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        y, first = self.first.step(x, first)
        y, second = self.second.step(self.dropout(y), second)
        return (x + self.dropout(y)).relu(), first, second


class TemporalConvolution(nn.Module):
    """A TCN. Dilations double, so an output reads the last 1 + 2 * (kernel_size - 1) * (2**layers - 1) elements."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.entry = nn.Linear(config.input_width, config.width)
        self.blocks = nn.ModuleList(TemporalBlock(config, 2**layer) for layer in range(config.layers))

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        x = self.entry(x).mT  # channels last, which the kernels keep
        for block in self.blocks:
            x = block(x)
        return _last(x.mT, lengths) if self.config.head == "sequence" else x.mT

    def step(self, x: Tensor, state: State | None) -> tuple[Tensor, State]:
        x, after = self.entry(x).mT, []
        for index, block in enumerate(self.blocks):
            assert isinstance(block, TemporalBlock)
            x, *kept = block.step(x, *(state[2 * index : 2 * index + 2] if state else (None, None)))
            after += kept
        return x.mT, tuple(after)


class ConvPool(nn.Module):
    """Convolutions with a ReLU, a halving max-pool between each two, and at the end the maximum over all places."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            Conv1d(*pair, config.kernel_size, padding="same", activation="relu", keep_layout=True)
            for pair in _widths(config)
        )

    def forward(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        x = x.mT
        for layer, convolution in enumerate(self.convolutions):
            if layer:
                x = F.max_pool1d(x, 2, ceil_mode=True)
                lengths = None if lengths is None else (lengths + 1) // 2
            x = convolution(x)
            if lengths is not None:  # a zero is the next layer's own padding, and beats no output of a ReLU
                x = x.masked_fill(torch.arange(x.shape[2], device=x.device) >= lengths[:, None, None], 0)
        return x.max(2).values


class ImageConvPool(nn.Module):
    """The same for x: [batch, channels, height, width]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(*pair, config.kernel_size, padding="same") for pair in _widths(config)
        )

    def forward(self, x: Tensor, lengths: None) -> Tensor:
        for layer, convolution in enumerate(self.convolutions):
            x = convolution(F.max_pool2d(x, 2, ceil_mode=True) if layer else x).relu()
        return x.flatten(2).max(2).values


class AutoEncoder(nn.Module):
    """Squeezes x: [batch, features] through a code. The head is the decoder's last layer."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Linear(*pair) for pair in _widths(config))
        self.bottleneck = nn.Linear(config.width, config.code_size)
        self.up = nn.ModuleList(nn.Linear(*pair) for pair in _widths(config, config.code_size))

    def code(self, x: Tensor) -> Tensor:
        return self.bottleneck(_through(self.down, x))

    def forward(self, x: Tensor, lengths: None) -> Tensor:
        return _through(self.up, self.code(x))


ENCODERS: dict[str, type[nn.Module]] = {
    **dict.fromkeys(["lstm", "gru", "rnn"], Recurrent),
    "tcn": TemporalConvolution,
    "conv_pool": ConvPool,
    "conv_pool_2d": ImageConvPool,
    "autoencoder": AutoEncoder,
}


def _last(y: Tensor, lengths: Tensor | None) -> Tensor:
    return y[:, -1] if lengths is None else y.take_along_dim(lengths[:, None, None] - 1, 1).squeeze(1)


def _widths(config: Config, first: int | None = None) -> list[tuple[int, int]]:
    """The inputs and outputs of each layer of a plain stack."""
    return list(itertools.pairwise([first or config.input_width, *[config.width] * config.layers]))


def _through(layers: nn.ModuleList, x: Tensor) -> Tensor:
    for layer in layers:
        x = F.silu(layer(x))
    return x
