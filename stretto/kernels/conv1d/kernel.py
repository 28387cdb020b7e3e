"""What the depthwise and the dense form share. Activations are [batch, channels, steps], with any strides."""

import triton
import triton.language as tl

from stretto.kernels.activation.kernel import activation_backward
from stretto.kernels.primitives import is_half


@triton.jit
def peel(index, count):
    """Take the fastest-moving coordinate off a flat index. Grids have one axis, since the others end at 65,535."""
    return index // count, index % count


@triton.jit
def offsets(strides, sequence, channel, t):
    return sequence * strides[0] + channel * strides[1] + t * strides[2]


@triton.jit
def tile_coordinates(lane, outer, inner, OUTER: tl.constexpr, INNER: tl.constexpr):
    """Lay lanes over tile (outer, inner) of a grid of OUTER x INNER tiles. A tile's single row stays a scalar."""
    outer, inner = tl.cast(outer, tl.int64), tl.cast(inner, tl.int64)
    if OUTER == 1:
        inner = inner * INNER + lane
    else:
        outer, inner = outer * OUTER + lane // INNER, inner * INNER + lane % INNER
    return outer, inner


@triton.jit
def phase_offsets(first_tap, WALK: tl.constexpr):
    """For the phase that begins with this tap: how far its reads lag behind the walk, and its first position."""
    dilation: tl.constexpr = -WALK.step * WALK.spread // WALK.phases
    return peel(first_tap * dilation + WALK.origin * (WALK.spread - 1), WALK.spread)


@triton.jit
def load_padded(X, position, step_stride, length, live, MODE: tl.constexpr):
    """Read positions that may lie in the padding, which is never stored."""
    if MODE == "reflect":
        position = tl.abs(position)
        position = tl.minimum(position, 2 * (length - 1) - position)
    elif MODE == "replicate":
        position = tl.minimum(tl.maximum(position, 0), length - 1)
    elif MODE == "circular":
        position += tl.where(position < 0, length, tl.where(position < length, 0, -length))
    return tl.load(X + position * step_stride, live & (position >= 0) & (position < length), 0.0)


@triton.jit(do_not_specialize=["pieces", "splits"])
def incoming_kernel(
    DY, Z, DZ, BIAS_SUMS, dy_strides, z_strides, dz_strides, channels, length, pieces, splits,
    ACTIVATION: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """DZ, the gradient of the activation's input Z, and BIAS_SUMS: [splits, channels]."""
    split, block = peel(tl.program_id(0), tl.cdiv(channels, CHANNELS))
    channel = block.to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    total = tl.zeros((CHANNELS, STEPS), tl.float32)
    for piece in range(split, pieces, splits):
        sequence, span = peel(piece, tl.cdiv(length, STEPS))
        sequence, t = tile_coordinates(tl.arange(0, STEPS)[None, :], sequence, span, 1, STEPS)
        live = (channel < channels) & (t < length)
        dz = tl.load(DY + offsets(dy_strides, sequence, channel, t), live, 0.0)
        if ACTIVATION is not None:
            z = tl.load(Z + offsets(z_strides, sequence, channel, t), live, 0.0).to(tl.float32)
            dz = activation_backward(dz.to(tl.float32), z, ACTIVATION, is_half(Z.dtype))
        if DZ is not None:
            tl.store(DZ + offsets(dz_strides, sequence, channel, t), dz, live)
        total += dz
    if BIAS_SUMS is not None:
        tl.store(BIAS_SUMS + split.to(tl.int64) * channels + channel, tl.sum(total, 1, True), channel < channels)
