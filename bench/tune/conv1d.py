"""Plans are for one layer's channels, taps, stride, dilation and padding. Add your own layers to LAYERS."""

import functools

from bench.tune import Case, around, random, vary
from stretto.kernels.conv1d import conv1d, plans

# [batch, channels, length], input channels a group, taps, and the other arguments.
LAYERS = [
    ((8, 2048, 4096), 1, 4, dict(causal=True, activation="silu")),
    ((32, 512, 1024), 1, 31, dict(causal=True, activation="silu")),
    ((8, 2048, 4096), 1, 3, dict(padding=1)),
    ((32, 512, 1024), 1, 31, dict(padding=15)),
    ((32, 256, 2048), 256, 3, dict(causal=True, activation="relu", dilation=8)),
    ((32, 256, 2048), 256, 3, dict(padding=1)),
]


def inputs(shape, ins, taps, channels_last):
    batch, channels, length = shape
    x = random(batch, length, channels).mT if channels_last else random(*shape)
    return [x, random(channels, ins, taps, scale=(ins * taps) ** -0.5), random(channels)]


def case(shape, ins, taps, options, channels_last, backward):
    call = functools.partial(conv1d, groups=shape[1] // ins, keep_layout=True, **options)
    return Case(f"{shape}, {taps} taps", functools.partial(inputs, shape, ins, taps, channels_last), call, backward)


CASES = [case(*layer, last, backward) for layer in LAYERS for last in (False, True) for backward in (False, True)]


def depthwise(rule, walk, channels_last, **_):
    runs = [run for run in around(rule.run) if len(plans.window_starts(walk, run)) * run <= plans.MAX_WINDOW]
    across = around(rule.channels) if channels_last else (rule.channels, 4 * rule.channels)
    return [
        tile._replace(runs=lanes // tile.channels)
        for tile in vary(rule, channels=across, run=runs, stages=(1, 3))
        for lanes in (128, 256, 512)
        if lanes >= tile.channels
    ]


def dense(rule, walk, work, gpu, entries=(32, 64), positions=(64, 128, 256), **_):
    tiles = [plans.fit(walk, work, gpu, outs, e, p) for outs in (64, 128) for e in entries for p in positions]
    tried = [plan for tile in tiles for plan in vary(tile, warps=(4, 8), stages=(3, 4))]
    return [*tried, *vary(rule, registers=(None,))]


CANDIDATES = {
    plans.depthwise_tile: depthwise,
    plans.dense_plan: dense,
    plans.dense_weight_plan: functools.partial(dense, entries=(64, 128), positions=(32, 64, 128)),
}
