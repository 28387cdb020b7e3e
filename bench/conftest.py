import importlib.metadata
import platform
from typing import Any

import pytest
import torch

from bench.harness import ON_GPU, Clock, Run
from bench.report import table

_results: list[dict[str, Any]] = []


def pytest_collection_modifyitems(config, items):
    Run.quick = config.option.markexpr == "quick"
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=Clock.read))
        if not ON_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _collect(request, benchmark):
    torch.manual_seed(0)
    yield
    if "seconds" in benchmark.extra_info:
        _results.append({"name": request.node.name, "extra_info": benchmark.extra_info})


def pytest_benchmark_update_machine_info(machine_info):
    """Saved beside the commit that pytest-benchmark records."""
    cpu = machine_info["cpu"].get("brand_raw")
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    machine_info.clear()
    machine_info.update(
        gpu=torch.cuda.get_device_name() if ON_GPU else None,
        cpu=f"{cpu}, {torch.get_num_threads()} threads",
        python=platform.python_version(),
        cuda=torch.version.cuda,
        **{name: installed.get(name) for name in ("torch", "triton", "transformers")},
    )


def pytest_terminal_summary(terminalreporter):
    if _results:
        terminalreporter.write_line(table(_results))
