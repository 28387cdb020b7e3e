# mypy: ignore-errors
"""The depthwise form: a sliding window in registers.

A lane computes a run of consecutive outputs of one channel. A run, or a window, is a tuple with one [lanes] vector for
each step, so a shift by a tap is an index at compile time and costs nothing. What is left is a multiply-add a tap.
"""

import triton
import triton.language as tl

from stretto.kernels.activation.kernel import activation_backward, apply_activation
from stretto.kernels.conv1d.kernel import load_padded, peel, phase_offsets
from stretto.kernels.primitives import is_half


@triton.jit
def _lanes(block, span, PLAN: tl.constexpr):
    """Each lane's channel and first output. Neighbouring lanes are neighbours in memory."""
    lane = tl.arange(0, PLAN.channels * PLAN.runs)
    if PLAN.channels_last:
        run, channel = peel(lane, PLAN.channels)
    else:
        channel, run = peel(lane, PLAN.runs)
    return tl.cast(block, tl.int64) * PLAN.channels + channel, (tl.cast(span, tl.int64) * PLAN.runs + run) * PLAN.run


@triton.jit
def _unstack(parts):
    """([lanes, n],) to n vectors of [lanes]. A thread holds a lane's whole run, so no data moves."""
    if parts[0].shape[1] == 1:
        return [part.reshape(part.shape[0]) for part in parts]
    else:
        pairs = [tl.split(part.reshape(part.shape[0], part.shape[1] // 2, 2)) for part in parts]
        return _unstack([pair[0] for pair in pairs] + [pair[1] for pair in pairs])


@triton.jit
def _stack(parts):
    """The inverse of `_unstack`."""
    if len(parts) == 1:
        return parts[0].reshape(parts[0].shape[0], parts[0].numel // parts[0].shape[0])
    else:
        pairs = ()
        for i in tl.static_range(len(parts) // 2):
            pairs += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        return _stack(pairs)


@triton.jit
def _load_run(X, start, step_stride, length, live, MODE: tl.constexpr, PLAN: tl.constexpr):
    """X points at each lane's channel."""
    if PLAN.channels_last:
        run = []
        for i in tl.static_range(tl.constexpr(PLAN.run)):
            run += [load_padded(X, start + i, step_stride, length, live, MODE).to(tl.float32)]
    else:
        position = start[:, None] + tl.arange(0, PLAN.run)
        run = _unstack((load_padded(X[:, None], position, step_stride, length, live[:, None], MODE).to(tl.float32),))
    return run


@triton.jit
def _store_run(Y, run, start, step_stride, length, live, SPREAD: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    if CHANNELS_LAST:
        for i in tl.static_range(len(run)):
            tl.store(Y + (start + i * SPREAD) * step_stride, run[i], live & (start + i * SPREAD < length))
    else:
        position = start[:, None] + tl.arange(0, len(run)) * SPREAD
        tl.store(Y[:, None] + position * step_stride, _stack(run), live[:, None] & (position < length))


@triton.jit
def _load_window(X, start, step_stride, length, live, WALK: tl.constexpr, PLAN: tl.constexpr):
    MODE: tl.constexpr = WALK.mode
    window = []
    for i in tl.static_range(len(PLAN.starts)):
        window += _load_run(X, start + PLAN.starts[i], step_stride, length, live, MODE, PLAN)
    return window


@triton.jit
def _load_bias(BIAS, channel, live, PLAN: tl.constexpr):
    bias = tl.zeros(channel.shape, tl.float32) if BIAS is None else tl.load(BIAS + channel, live, 0.0).to(tl.float32)
    run = ()
    for _ in tl.static_range(tl.constexpr(PLAN.run)):
        run += (bias,)
    return run


@triton.jit
def _add_taps(sums, window, W, first_tap, tap_stride, live, WALK: tl.constexpr, PLAN: tl.constexpr):
    """Add to a run the products of a window with its taps. W points at each lane's filter."""
    for j in tl.static_range(tl.constexpr(PLAN.taps)):
        tap = tl.cast(first_tap + j * WALK.phases, tl.int64)
        if WALK.taps % (PLAN.taps * WALK.phases) == 0 or tap < WALK.taps:
            weight = tl.load(W + tap * tap_stride, live, 0.0).to(tl.float32)
            added = ()
            for i in tl.static_range(tl.constexpr(PLAN.run)):
                added += (sums[i] + weight * window[PLAN.slots[j] + i * WALK.stride],)
            sums = added
    return sums


@triton.jit
def depthwise_kernel(
    X, W, BIAS, RESIDUAL, Y, Z, x_strides, w_strides, residual_strides, y_strides, channels, x_length, y_length,
    ACTIVATION: tl.constexpr, Y_CHANNELS_LAST: tl.constexpr, WALK: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """W: [channels, ins, taps]. Z, if given, keeps the activation's input and is laid out like Y."""
    program, first_tap = peel(tl.program_id(0), WALK.phases)
    program, span = peel(program, tl.cdiv(y_length, PLAN.runs * PLAN.run * WALK.spread))
    sequence, block = peel(program, tl.cdiv(channels, PLAN.channels))
    sequence = sequence.to(tl.int64)
    channel, t = _lanes(block, span, PLAN)
    live = channel < channels
    lag, phase = phase_offsets(first_tap, WALK)

    windows: tl.constexpr = (WALK.phase_taps + PLAN.taps - 1) // PLAN.taps
    z = _load_bias(BIAS, channel, live, PLAN)
    for piece in range(WALK.ins * windows):
        source, j = peel(tl.cast(piece, tl.int64), windows)
        j *= PLAN.taps
        ROW = X + sequence * x_strides[0] + (channel // WALK.outs * WALK.ins + source) * x_strides[1]
        window = _load_window(ROW, t * WALK.stride + (j * WALK.step - lag), x_strides[2], x_length, live, WALK, PLAN)
        FILTER = W + channel * w_strides[0] + source * w_strides[1]
        z = _add_taps(z, window, FILTER, first_tap + j * WALK.phases, w_strides[2], live, WALK, PLAN)

    t = t * WALK.spread + phase
    at = sequence * y_strides[0] + channel * y_strides[1]
    if Z is not None:
        _store_run(Z + at, z, t, y_strides[2], y_length, live, WALK.spread, Y_CHANNELS_LAST)
    if RESIDUAL is not None:
        RESIDUAL += sequence * residual_strides[0] + channel * residual_strides[1]
        residual = _load_run(RESIDUAL, t, residual_strides[2], y_length, live, "zeros", PLAN)
    y = ()
    for i in tl.static_range(tl.constexpr(PLAN.run)):
        activated = apply_activation(z[i], ACTIVATION, is_half(Y.dtype))
        y += (activated if RESIDUAL is None else activated + residual[i],)
    _store_run(Y + at, y, t, y_strides[2], y_length, live, WALK.spread, Y_CHANNELS_LAST)


@triton.jit
def _store_channel_sums(SUMS, total, block, channels, PLAN: tl.constexpr):
    if PLAN.channels_last:
        total = tl.sum(total.reshape(PLAN.runs, PLAN.channels), 0)
    else:
        total = tl.sum(total.reshape(PLAN.channels, PLAN.runs), 1)
    channel = block * PLAN.channels + tl.arange(0, PLAN.channels)
    tl.store(SUMS + channel, total, channel < channels)


@triton.jit(do_not_specialize=["pieces", "splits"])
def depthwise_weight_kernel(
    X, W, BIAS, DY, DZ, SUMS, x_strides, w_strides, dy_strides, dz_strides,
    channels, x_length, y_length, pieces, splits,
    ACTIVATION: tl.constexpr, WALK: tl.constexpr, PLAN: tl.constexpr,
):  # fmt: skip
    """SUMS: [splits, taps + 1, channels], the shares of the weight's gradient and, last, of the bias's.

    With an ACTIVATION one window holds every tap. Its input is recomputed from that, and its gradient written to DZ.
    """
    windows: tl.constexpr = (WALK.taps + PLAN.taps - 1) // PLAN.taps
    program, first_tap = peel(tl.program_id(0), windows)
    first_tap = first_tap.to(tl.int64) * PLAN.taps
    split, block = peel(program, tl.cdiv(channels, PLAN.channels))
    bias_total = tl.zeros((PLAN.channels * PLAN.runs,), tl.float32)
    totals = ()
    for _ in tl.static_range(tl.constexpr(PLAN.taps)):
        totals += (bias_total,)

    for piece in tl.range(split, pieces, splits, num_stages=PLAN.stages):
        sequence, span = peel(piece, tl.cdiv(y_length, PLAN.runs * PLAN.run))
        sequence = tl.cast(sequence, tl.int64)
        channel, t = _lanes(block, span, PLAN)
        live = channel < channels
        ROW = X + sequence * x_strides[0] + channel // WALK.outs * x_strides[1]
        window = _load_window(ROW, t * WALK.stride + first_tap * WALK.step, x_strides[2], x_length, live, WALK, PLAN)
        ROW = DY + sequence * dy_strides[0] + channel * dy_strides[1]
        dz = _load_run(ROW, t, dy_strides[2], y_length, live, "zeros", PLAN)
        if ACTIVATION is not None:
            z = _load_bias(BIAS, channel, live, PLAN)
            z = _add_taps(z, window, W + channel * w_strides[0], 0, w_strides[2], live, WALK, PLAN)
            dy, dz = dz, ()
            for i in tl.static_range(tl.constexpr(PLAN.run)):
                dz += (activation_backward(dy[i], z[i], ACTIVATION, is_half(X.dtype)),)
            if DZ is not None:
                ROW = DZ + sequence * dz_strides[0] + channel * dz_strides[1]
                _store_run(ROW, dz, t, dz_strides[2], y_length, live, 1, PLAN.channels_last)
        for i in tl.static_range(tl.constexpr(PLAN.run)):
            bias_total += dz[i]
            added = ()
            for j in tl.static_range(tl.constexpr(PLAN.taps)):
                added += (totals[j] + dz[i] * window[PLAN.slots[j] + i * WALK.stride],)
            totals = added

    SUMS += split.to(tl.int64) * (WALK.taps + 1) * channels
    for j in tl.static_range(tl.constexpr(PLAN.taps)):
        if first_tap + j < WALK.taps:
            _store_channel_sums(SUMS + (first_tap + j) * channels, totals[j], block, channels, PLAN)
    if first_tap == 0:
        _store_channel_sums(SUMS + tl.cast(channels, tl.int64) * WALK.taps, bias_total, block, channels, PLAN)
