"""Results as SVG. The charts have no background, and their colours read on white and on black."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bench.report.gaps import matches
from bench.report.results import Case, Results
from bench.report.tables import by_topic

INK, WIN, LOSS = "#78818c", "#2f81f7", "#e5642b"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "stretto",  # otherwise ids are random
    "font.size": 10,
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left", "ytick.left"), False),
}
TASKS = {
    "Decode": "decode[*]",
    "Prefill": "prefill[*]",
    "Requests of mixed lengths": "offline[*]",
    "Chat": "chat[*]",
    "Beam search": "beams[*]",
    "Embed": "encode[embed-*]",
    "Classify text": "encode[classify-*]",
    "Classify images": "encode[classify_images-*]",
    "Rerank": "encode[rerank-*]",
    "Fill a mask": "encode[fill_mask-*]",
    "Tag": "encode[tag-*]",
    "Train GPT-2": "train_gpt2[*]",
    "Start to first token": "startup[*]",
}
KERNELS = {"Attention": "attention[*]", "Norms": "norm[*]", "LSTM and GRU": "recurrent[*]", "Conv1d": "conv1d[*]"}


@matplotlib.rc_context(STYLE)
def draw_headline(results: Results, file: Path) -> None:
    rows = {
        label: [ratio for case in results.cases if matches(pattern, case.name) and (ratio := case.ratio())]
        for label, pattern in (TASKS | KERNELS).items()
    }
    rows = {label: ratios for label, ratios in rows.items() if ratios}
    figure = _figure(len(rows), width=7.5)
    axes = figure.subplots()
    _draw_ratios(axes, rows)
    axes.set_xlabel("Speed over the best peer: each case, and their geometric mean")
    figure.suptitle(f"Stretto on {results.device}")
    _save(figure, file)


@matplotlib.rc_context(STYLE)
def draw_device(results: Results, file: Path) -> None:
    benchmarks = {}
    for cases in by_topic(results.cases).values():
        for case in filter(Case.ratio, cases):
            benchmarks.setdefault(case.benchmark, []).append(case)
    figure = _figure(len(benchmarks), width=9)
    left, right = figure.subplots(1, 2, sharey=True)
    _draw_ratios(left, {name: [*map(Case.ratio, own)] for name, own in benchmarks.items()})
    left.set_xlabel("Speed over the best peer")
    shares = [(case.share, row) for row, own in enumerate(benchmarks.values()) for case in own if case.share]
    right.plot([x for x, _ in shares], [row for _, row in shares], "o", color=WIN, markersize=4, clip_on=False)
    right.axvline(1, color=INK, linewidth=1, linestyle="--")
    right.grid(axis="y", color=INK, alpha=0.2)
    right.set(xlabel="Share of the hardware's limit", xlim=(0, None))
    right.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _save(figure, file)


def _draw_ratios(axes: Axes, rows: Mapping[str, Sequence[float]]) -> None:
    means = [statistics.geometric_mean(ratios) for ratios in rows.values()]
    axes.barh(range(len(rows)), means, 0.7, color=[WIN if x >= 1 else LOSS for x in means], alpha=0.3, linewidth=0)
    for color, wins in ((WIN, True), (LOSS, False)):
        dots = [(x, row) for row, ratios in enumerate(rows.values()) for x in ratios if (x >= 1) == wins]
        axes.plot([x for x, _ in dots], [row for _, row in dots], "o", color=color, markersize=4)
    axes.axvline(1, color=INK, linewidth=1, linestyle="--")
    axes.set_yticks(range(len(rows)), [f"{label}   {mean:.2f}x" for label, mean in zip(rows, means, strict=True)])
    axes.set(xlim=(0, None), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")


def _figure(rows: int, width: float) -> Figure:
    return Figure((width, 1 + 0.26 * rows), layout="constrained")


def _save(figure: Figure, file: Path) -> None:
    figure.savefig(file, transparent=True, metadata={"Date": None, "Creator": None})
