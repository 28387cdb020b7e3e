"""Recurrent layers in plain torch, a step at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# By the names that torch gives its cells. A GRU's candidate takes two slots: its input part and its recurrent part.
GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
SLOTS = GATES | {"GRU": 4}


class Weights(NamedTuple):
    """One direction of one layer, in torch's shapes. `peephole` is [3 * hidden]: input, forget and output gates."""

    input: Tensor
    recurrent: Tensor
    input_bias: Tensor | None = None
    recurrent_bias: Tensor | None = None
    projection: Tensor | None = None
    peephole: Tensor | None = None


class Timeline(NamedTuple):
    """Which row of a [rows, width] matrix holds each step of each sequence."""

    steps: int
    batch: int
    batch_first: bool = False
    lengths: Tensor | None = None  # [batch]
    starts: Tensor | None = None  # [steps]: each step's first row where sequences are packed, longest first
    reset: Tensor | None = None  # [rows]: true where a step starts afresh

    def rows(self, t: Tensor) -> Tensor:
        """The row of each sequence at its own step of t: [..., batch]."""
        sequence = torch.arange(self.batch, device=t.device)
        if self.starts is not None:
            return self.starts[t] + sequence
        return sequence * self.steps + t if self.batch_first else t * self.batch + sequence


def step(cell: str, x: Tensor, h: Tensor, c: Tensor | None, weights: Weights) -> tuple[Tensor, Tensor | None]:
    """The state after one step. Only an LSTM has a `c`."""
    from_x = F.linear(x, weights.input, weights.input_bias)
    from_h = F.linear(h, weights.recurrent, weights.recurrent_bias)
    if cell == "GRU":
        (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, 1), from_h.chunk(3, 1)
        n = torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n)
        return n + torch.sigmoid(x_z + h_z) * (h - n), None
    if c is None:
        return (torch.tanh if cell == "RNN_TANH" else torch.relu)(from_x + from_h), None
    i, f, g, o = (from_x + from_h).chunk(4, 1)
    peephole = None if weights.peephole is None else weights.peephole.chunk(3)
    if peephole is not None:
        i, f = i + peephole[0] * c, f + peephole[1] * c
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    h = torch.sigmoid(o if peephole is None else o + peephole[2] * c) * torch.tanh(c)
    return (h if weights.projection is None else F.linear(h, weights.projection)), c


def layer(
    cell: str, x: Tensor, directions: Sequence[Weights], h0: Tensor | None, c0: Tensor | None, timeline: Timeline
) -> tuple[Tensor, Tensor, Tensor | None]:
    """x: [rows, inputs]. Returns [rows, directions * outputs] and the final states, [directions, batch, width]."""
    gates, outputs = directions[0].recurrent.shape
    if h0 is None:
        h0 = x.new_zeros((len(directions), timeline.batch, outputs))
    if c0 is None and cell == "LSTM":
        c0 = x.new_zeros((len(directions), timeline.batch, gates // 4))
    results = [
        _direction(cell, x, weights, h0[reverse], None if c0 is None else c0[reverse], timeline, reverse)
        for reverse, weights in enumerate(directions)
    ]
    ys, hs, cs = zip(*results, strict=True)
    return torch.cat(ys, 1), torch.stack(hs), None if c0 is None else torch.stack(cs)


def _direction(
    cell: str, x: Tensor, weights: Weights, h: Tensor, c: Tensor | None, timeline: Timeline, reverse: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    t = torch.arange(timeline.steps, device=x.device)[:, None].expand(-1, timeline.batch)
    live = t < (timeline.steps if timeline.lengths is None else timeline.lengths)
    rows = timeline.rows(t).where(live, 0)
    cleared = None
    if timeline.reset is not None:
        cleared = timeline.reset[rows] & live
        cleared = F.pad(cleared[1:], (0, 0, 0, 1)) if reverse else cleared
    inputs, outputs = x[rows].unbind(), []
    for index in reversed(range(timeline.steps)) if reverse else range(timeline.steps):
        if cleared is not None:
            h = h.masked_fill(cleared[index, :, None], 0)
            c = None if c is None else c.masked_fill(cleared[index, :, None], 0)
        new_h, new_c = step(cell, inputs[index], h, c, weights)
        alive = live[index, :, None]
        h = new_h.where(alive, h)
        c = None if c is None or new_c is None else new_c.where(alive, c)
        outputs.append(new_h.where(alive, 0))
    y = torch.stack(outputs[::-1] if reverse else outputs).flatten(0, 1)
    return y.new_zeros((x.shape[0], y.shape[1])).index_add(0, rows.flatten(), y), h, c
