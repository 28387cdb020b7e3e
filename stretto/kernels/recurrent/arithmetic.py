# mypy: ignore-errors
"""Device code: what each kind of cell computes, and its derivative. The time loop and the single step share it.

A cell's input is `pre`, a tuple of [rows, units] fp32 tiles of pre-activations, one a slot:

    LSTM   input, forget, candidate, output
    GRU    reset, update, the candidate's input part, its recurrent part
    RNN    the only one

`c` is the LSTM's cell state, which the others pass through. `peephole` is three [1, units] tiles, or none.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from stretto.kernels.primitives import INTERPRETED


@triton.jit
def tanh(x, APPROXIMATE: tl.constexpr):
    """The approximation is one instruction, and good to about the last bit of fp16."""
    if INTERPRETED:
        y = (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32)
    elif APPROXIMATE:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        y = libdevice.tanh(x)
    return y


@triton.jit
def sigmoid(x, APPROXIMATE: tl.constexpr):
    return 0.5 * tanh(0.5 * x, True) + 0.5 if APPROXIMATE else 1 / (1 + tl.exp(-x))


@triton.jit
def _lstm(pre, c, peephole, APPROXIMATE: tl.constexpr):
    i, f, g, o = pre
    if len(peephole) > 0:
        i += peephole[0] * c
        f += peephole[1] * c
    i, f, g = sigmoid(i, APPROXIMATE), sigmoid(f, APPROXIMATE), tanh(g, APPROXIMATE)
    c = f * c + i * g
    if len(peephole) > 0:
        o += peephole[2] * c
    return i, f, g, sigmoid(o, APPROXIMATE), c, tanh(c, APPROXIMATE)


@triton.jit
def _gru(pre, APPROXIMATE: tl.constexpr):
    r = sigmoid(pre[0], APPROXIMATE)
    return r, sigmoid(pre[1], APPROXIMATE), tanh(pre[2] + r * pre[3], APPROXIMATE)


@triton.jit
def advance(pre, h, c, peephole, CELL: tl.constexpr, APPROXIMATE: tl.constexpr):
    """The state after a step."""
    if CELL == "LSTM":
        _i, _f, _g, o, c, squashed = _lstm(pre, c, peephole, APPROXIMATE)
        h = o * squashed
    elif CELL == "GRU":
        _r, z, n = _gru(pre, APPROXIMATE)
        h = n + z * (h - n)
    elif CELL == "RNN_TANH":
        h = tanh(pre[0], APPROXIMATE)
    else:
        h = tl.where(pre[0] < 0, 0.0, pre[0])  # keeps NaN
    return h, c


@triton.jit
def differentiate(pre, h, c, peephole, dh, dc, CELL: tl.constexpr, APPROXIMATE: tl.constexpr):
    """From the gradients of the state after a step, those of `pre`, `h`, `c` and each row's `peephole`.

    The gradient of `h` leaves out what flows through the recurrent weights.
    """
    d_peephole = ()
    direct = tl.full(dh.shape, 0, tl.float32)
    if CELL == "LSTM":
        i, f, g, o, new_c, squashed = _lstm(pre, c, peephole, APPROXIMATE)
        do = dh * (squashed * o * (1 - o))
        dc += dh * (o * (1 - squashed * squashed))
        if len(peephole) > 0:
            dc += do * peephole[2]
        di, df = dc * (g * i * (1 - i)), dc * (c * f * (1 - f))
        d_pre = (di, df, dc * (i * (1 - g * g)), do)
        dc *= f
        if len(peephole) > 0:
            dc += di * peephole[0] + df * peephole[1]
            d_peephole = (di * c, df * c, do * new_c)
    elif CELL == "GRU":
        r, z, n = _gru(pre, APPROXIMATE)
        dn = dh * ((1 - z) * (1 - n * n))
        d_pre = (dn * (pre[3] * r * (1 - r)), dh * ((h - n) * z * (1 - z)), dn, dn * r)
        direct = dh * z
    elif CELL == "RNN_TANH":
        y = tanh(pre[0], APPROXIMATE)
        d_pre = (dh * (1 - y * y),)
    else:
        d_pre = (tl.where(pre[0] <= 0, 0.0, dh),)
    return d_pre, direct, dc, d_peephole
