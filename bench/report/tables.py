"""Results as Markdown."""

from collections.abc import Iterable, Sequence

from bench.report import HANDED_OVER, OURS
from bench.report.gaps import case_gap, figure_of, gap_to, matches, reached
from bench.report.results import Case, Results
from bench.targets import H100, Target, targets_for

RANKED = 20  # the cases with the widest gaps that are listed together
# The heading of each file's cases, in the page's order. Any other file follows under its own name.
TOPICS = {
    "generation": "Generation",
    "chat": "Chat and streaming",
    "beams": "Beam search",
    "speculation": "Speculation",
    "quantization": "8-bit weights",
    "encoding": "Encoders",
    "training": "Training",
    "small_models": "Training small models",
    "commands": "Commands",
    "server": "HTTP",
    "layers": "Layers",
}


def generated_part(stored: Sequence[Results]) -> str:
    on_h100 = [case for results in stored if targets_for(results.gpu) is H100 for case in results.cases]
    parts = ["## Targets on an H100", target_table(H100, on_h100)]
    for results in stored:
        parts += _device_sections(results)
    return "\n\n".join(parts)


def case_table(cases: Iterable[Case], gpu: str | None) -> str:
    rows = []
    for case in cases:
        others = sorted((seconds, name) for name, seconds in case.seconds.items() if name != OURS)
        ratio, gap = case.ratio(), case_gap(case, targets_for(gpu))
        notes = ({"peak memory": _shown("bytes", case.peak_bytes)} if case.peak_bytes else {}) | case.notes
        rows.append({
            "Case": f"`{case.name}`",
            "Stretto": _speed(case, case.seconds[OURS]),
            "Peers, best first": "; ".join(f"{name} {_speed(case, seconds)}" for seconds, name in others),
            "Ratio": _shown("ratio", ratio) if ratio else "",
            "Share of the limit": _shown("share", case.share) if case.share else "",
            "Gap": _verdict(gap[0], [case]) if gap else "",
            "Notes": "; ".join(f"{label}: {text}" for label, text in notes.items()),
        })  # fmt: skip
    return _markdown(rows)


def target_table(targets: Iterable[Target], cases: Sequence[Case]) -> str:
    rows = []
    for target in targets:
        figure, own = reached(target, cases), [case for case in cases if matches(target.cases, case.name)]
        spread = f", the worst of {len(own)}" if len(own) > 1 and not target.mean_of else ""
        rows.append({
            "Work": target.work,
            "Cases": f"`{target.cases}`",
            "Target": _aim(target),
            "Reached": _shown(target.measure, figure) + spread if figure else "not measured",
            "Gap": _verdict(gap_to(target, figure), own) if figure else "",
        })  # fmt: skip
    return _markdown(rows)


def _ranking(results: Results) -> list[str]:
    gaps = [(*gap, case) for case in results.cases if (gap := case_gap(case, targets_for(results.gpu))) and gap[0] > 1]
    rows = [
        {
            "Case": f"`{case.name}`",
            "Aim": _aim(target),
            "Reached": _shown(target.measure, figure_of(case, target)),
            "Gap": _verdict(gap, [case]),
        }
        for gap, target, case in sorted(gaps, key=lambda each: -each[0])[:RANKED]
    ]
    summary = f"{len(gaps)} of {len(results.cases)} cases fall short of their aim."
    return ["### The widest gaps", summary, *([_markdown(rows)] if rows else [])]


def _device_sections(results: Results) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    parts = [
        f"## {results.device}",
        f"Recorded at commit {' and '.join(results.commits)}, with {versions}.",
        f"![Every case's ratio, and its share of the limit](charts/{results.slug}.svg)",
    ]
    if results.gpu is None:
        parts += ["### Targets on a CPU", target_table(targets_for(None), results.cases)]
    parts += _ranking(results)
    for topic, cases in by_topic(results.cases).items():
        parts += [f"### {TOPICS.get(topic, topic.capitalize())}", case_table(cases, results.gpu)]
    return parts


def by_topic(cases: Iterable[Case]) -> dict[str, list[Case]]:
    topics: dict[str, list[Case]] = {topic: [] for topic in TOPICS}
    for case in cases:
        topics.setdefault(case.topic, []).append(case)
    return {topic: own for topic, own in topics.items() if own}


def _verdict(gap: float, cases: Iterable[Case]) -> str:
    verdict = f"{gap:.2f}" if gap > 1 else "met"
    return f"missed: {HANDED_OVER}" if gap <= 1 and any(HANDED_OVER in case.notes for case in cases) else verdict


def _aim(target: Target) -> str:
    return _shown(target.measure, target.value) + {
        "ratio": f" {target.peer or 'the best peer'}",
        "share": " of the limit",
    }.get(target.measure, "")


def _speed(case: Case, seconds: float) -> str:
    return _shown("rate", case.work / seconds, case.unit) if case.work else _shown("seconds", seconds)


def _shown(measure: str, figure: float, unit: str = "tokens") -> str:
    match measure:
        case "rate":
            return f"{figure:,.{0 if figure >= 100 else 1}f} {unit}/s"
        case "ratio":
            return f"{figure:.2f}x"
        case "share":
            return f"{figure:.{0 if figure >= 0.01 else 1}%}"
        case "bytes":
            return f"{figure / 2**30:.1f} GiB"
    rounded = float(f"{figure:.3g}")
    scale, unit = (1, "s") if rounded >= 1 else (1e3, "ms") if rounded >= 1e-3 else (1e6, "µs")
    return f"{rounded * scale:g} {unit}"


def _markdown(rows: Sequence[dict[str, str]]) -> str:
    """A column with nothing in it is left out."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
