"""Times Stretto and its peers turn by turn, and measures the limits of the device that they run on."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import pytest
import torch

from bench.report import OURS
from stretto.kernels.linear.product import product

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"

Trial = Callable[[], float]  # runs once, and returns the seconds that count


class Run:
    quick = False  # set for `-m quick`, which takes one round and leaves out the peers that take minutes to compile
    rounds: int | None = None  # in place of each case's own number


class Clock:
    """pytest-benchmark's timer. It advances only by the seconds that our trials report."""

    now = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.now


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def eager(call: Callable[[], object], repeats: int = 1) -> Trial:
    """Wall time a call, host and device together."""

    def trial() -> float:
        start = now()
        for _ in range(repeats):
            call()
        return (now() - start) / repeats

    return trial


def sustained(call: Callable[[], object], seconds: float = 0.1) -> Trial:
    """As `eager`, over as many calls as took about `seconds` the last time."""
    repeats = 1

    def trial() -> float:
        nonlocal repeats
        each = eager(call, repeats)()
        repeats = math.ceil(seconds / each)
        return each

    return trial


def graphed(call: Callable[[], object], repeats: int = 20) -> Trial:
    """Device time a call, replayed from a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            call()
    replay = eager(graph.replay, 5)
    return lambda _inputs=call: replay() / repeats  # the graph has only the addresses of what `call` keeps alive


@functools.cache
def bandwidth() -> float:
    """Bytes a second: read plus written by a copy on a GPU, and read by a sum on a CPU, where that is the higher."""
    source = torch.ones(1 << 28, device=DEVICE)
    target = torch.empty_like(source) if ON_GPU else None
    trial = eager(source.sum if target is None else lambda: target.copy_(source), 3)
    return source.nbytes * (2 if ON_GPU else 1) / min(trial() for _ in range(5))


@functools.cache
def matmul_rate(dtype: torch.dtype) -> float:
    """FLOP a second of a large product, by the routine that Stretto itself would use for it."""
    size = 8192 if ON_GPU else 2048
    x = torch.randn(size, size, device=DEVICE, dtype=dtype)
    trial = eager(lambda: product(x, x, None, False), 10 if ON_GPU else 1)
    return 2 * size**3 / min(trial() for _ in range(5))


def limit(dtype: torch.dtype, bytes_moved: float = 0, flops: float = 0) -> float:
    """The least seconds in which this device could do the work."""
    return max(bytes_moved / bandwidth(), flops / matmul_rate(dtype) if flops else 0)


def race(
    benchmark: Any,
    trials: Mapping[str, Trial],
    *,
    rounds: int = 5,
    work: float | None = None,
    unit: str = "tokens",
    least_seconds: float | None = None,
) -> None:
    """Time `trials["stretto"]` and its peers in alternation, since a card's speed drifts within a run.

    Check the result first. Each contender is warmed on the very work that is timed. Figures are medians. With `work`,
    they are shown as `unit`s a second. A contender named "our ..." is shown, but is no peer. Targets are in targets.py.
    """
    peers: dict[str, list[float]] = {name: [] for name in trials if name != OURS}
    out_of_memory = []

    def run_peers() -> None:
        for name in list(peers):
            try:
                peers[name].append(trials[name]())
            except torch.OutOfMemoryError:
                del peers[name]
                out_of_memory.append(name)

    def run_ours() -> None:
        Clock.now += trials[OURS]()

    trials[OURS]()
    run_peers()
    benchmark.pedantic(run_ours, setup=run_peers, rounds=Run.rounds or rounds)
    seconds = {OURS: benchmark.stats["median"]} | {name: statistics.median(times[1:]) for name, times in peers.items()}
    benchmark.extra_info.update(seconds=seconds, work=work, unit=unit, least_seconds=least_seconds)
    if out_of_memory:
        note(benchmark, "out of memory", ", ".join(out_of_memory))


def note(benchmark: Any, label: str, text: str) -> None:
    """Show a further figure beside the case."""
    benchmark.extra_info.setdefault("notes", {})[label] = text


def cases(listed: Iterable[tuple[Any, ...] | str], quick: Container[tuple[Any, ...] | str]) -> list[Any]:
    """For `parametrize`, with those that `make gpu-check` runs marked. A case is a tuple of arguments, or a name."""
    return [
        pytest.param(*([case] if isinstance(case, str) else case), marks=[pytest.mark.quick] if case in quick else [])
        for case in listed
    ]
