import functools

from bench.tune import Case, around, random, vary
from stretto.kernels.norm import Norm, add_and_normalize, launch, normalize

WIDTHS = (384, 512, 768, 1024, 2048, 4096)
ELEMENTS = 1 << 26  # more than an L2 cache holds


def inputs(rows, width, fused):
    return [random(rows, width), random(width), random(width), *([random(rows, width)] if fused else [])]


def call(x, gain, bias, residual=None):
    norm = Norm(gain, bias, 1e-5, True)
    return normalize(x, norm) if residual is None else add_and_normalize(x, residual, norm)


def case(rows, width, fused, backward):
    return Case(f"{rows} x {width}", functools.partial(inputs, rows, width, fused), call, backward)


CASES = [
    case(rows, width, fused, backward)
    for width in WIDTHS
    for fused in (False, True)
    for rows, backward in ((13, False), (ELEMENTS // width, False), (4099, True), (ELEMENTS // width, True))
]


def forward(rule, width, **_):
    rows = (1, 2, 4, 8) if width <= rule.block else (1,)  # a row that is split has its programs to itself
    return [plan for plan in vary(rule, rows=rows, warps=(1, 2, 4, 8, 16)) if 8 <= _a_thread(plan) <= 64]


def backward(rule, width, **_):
    rows = around(rule.rows) if width <= rule.block else (rule.rows,)
    plans = vary(rule, rows=rows, warps=around(rule.warps, 1, 16), stages=(2, 3), programs=around(rule.programs))
    return [plan for plan in plans if 8 <= _a_thread(plan) <= 32]


def _a_thread(plan):
    return plan.rows * plan.block // (32 * plan.warps)


CANDIDATES = {launch.plan: forward, launch.backward_plan: backward}
