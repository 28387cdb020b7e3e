import math

import pytest

import stretto
from stretto.engine.graphs import Graphs


class Rerun(Graphs):
    """Stands in for CUDA graphs on a CPU: the same buckets, filler rows and buffers, run again and not replayed."""

    def capture(self, shape, step):
        self.replays[shape] = step


@pytest.fixture
def make_engine(checkpoint):
    """Engines in fp32 that work as on a GPU, wherever they run: one step behind, and in buckets.

    Their unused pages hold NaN, and every page must be free again at the end of the test.
    """
    engines = []

    def make(model="llama", device="cpu", dtype="float32", **options):
        source = checkpoint(model) if isinstance(model, str) else model
        engine = stretto.Engine(source, device, dtype, **dict(page_size=4) | options)
        runner = engine._loop.runner
        for layer in runner.cache:
            layer.keys.fill_(math.nan)
            layer.values.fill_(math.nan)
        if engine.device.type == "cpu" and options.get("cuda_graphs", True):
            engine._loop.lag, runner.graphs = 1, Rerun(engine.limits, engine.device)
        engines.append(engine)
        return engine

    yield make
    for engine in engines:
        stats = engine.stats()
        engine.close()
        assert (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.total_pages)
