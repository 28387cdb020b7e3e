import math

import pytest

import stretto


def rerun_instead_of_replaying(graphs):
    """Stands in for CUDA graphs on a CPU: the same buckets, filler rows and buffers, run again and not replayed."""
    graphs.enabled, graphs.capture = True, graphs.replays.__setitem__


def runner_of(engine):
    return engine._generator.loop.runner


@pytest.fixture
def make_engine(checkpoint):
    """Engines in fp32 that work as on a GPU, wherever they run: one step behind, and in buckets.

    Their unused pages hold NaN, and every page must be free again at the end of the test.
    """
    engines = []

    def make(model="llama", device="cpu", dtype="float32", **options):
        source = checkpoint(model) if isinstance(model, str) else model
        engine = stretto.Engine(source, device, dtype, **dict(page_size=4) | options)
        if engine.device.type == "cpu" and options.get("cuda_graphs", True):
            if engine.model.token_table is not None:
                rerun_instead_of_replaying(engine._encoder.runner.graphs)
            if "generate" in engine.tasks:
                rerun_instead_of_replaying(runner_of(engine).graphs)
                engine._generator.loop.lag = 1
        for layer in runner_of(engine).cache if "generate" in engine.tasks else ():
            layer.keys.fill_(math.nan)
            layer.values.fill_(math.nan)
        engines.append(engine)
        return engine

    yield make
    for engine in engines:
        stats = engine.stats()
        engine.close()
        assert (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.total_pages)
