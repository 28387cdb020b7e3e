"""Turns results into a Markdown table: `python -m bench.report SAVED.json`."""

import json
import sys
from pathlib import Path
from typing import Any

OURS = "stretto"


def figure(seconds: float, info: dict[str, Any]) -> str:
    if info["work"]:
        rate = info["work"] / seconds
        return f"{rate:,.{0 if rate >= 100 else 1}f} {info['unit']}/s"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def table(results: list[dict[str, Any]]) -> str:
    rows = [["Case", "Stretto", "Peers, best first", "Ratio", "Share of the limit", "H100 target"]]
    for result in results:
        info = result["extra_info"]
        ours = info["seconds"][OURS]
        peers = sorted((seconds, name) for name, seconds in info["seconds"].items() if name != OURS)
        shown = [f"{name} {figure(seconds, info)}" for seconds, name in peers]
        rows.append([
            result["name"].removeprefix("test_"),
            figure(ours, info) + (f" in {info['peak_bytes'] / 2**30:.1f} GiB" if "peak_bytes" in info else ""),
            "; ".join(shown + [f"{name} out of memory" for name in info["out_of_memory"]]),
            f"{peers[0][0] / ours:.2f}x" if peers else "",
            f"{info['least_seconds'] / ours:.0%}" if info["least_seconds"] else "",
            info["target"] or "",
        ])  # fmt: skip
    timed = {result["name"].removeprefix("test_"): result["extra_info"].get("delays") for result in results}
    if kinds := next(filter(None, timed.values()), None):
        delays = [["Case", *(f"{kind.capitalize()}, ms: median; 99th percentile" for kind in kinds)]]
        for name, seconds in timed.items():
            if seconds:
                delays.append([name, *("; ".join(f"{x * 1e3:,.1f}" for x in pair) for pair in seconds.values())])
        return f"{markdown(rows)}\n\n{markdown(delays)}"
    return markdown(rows)


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


if __name__ == "__main__":
    print(table(json.loads(Path(sys.argv[1]).read_bytes())["benchmarks"]))
