"""What the benchmarks must cover, though CI runs none of them."""

import ast
import subprocess
import sys

import pytest

import stretto.nn
from bench.report.__main__ import ROOT
from bench.report.charts import KERNELS, TASKS
from bench.report.gaps import matches
from bench.targets import CPU, H100

COLLECT = """
import sys, pytest, bench.harness
for on_gpu in (True, False):
    bench.harness.ON_GPU = on_gpu
    assert pytest.main(["bench", "--collect-only", "-q", "-p", "no:cacheprovider"]) == 0
    print("=" * 99)
    for name in [name for name in sys.modules if name.startswith("bench.") and name != "bench.harness"]:
        del sys.modules[name]
        vars(bench).pop(name.removeprefix("bench."), None)
"""


@pytest.fixture(scope="module")
def collected():
    """The names of the cases on a GPU, and on a CPU."""
    pytest.importorskip("tests.serve.servers")  # without the extra [dev], the server has no cases
    done = subprocess.run([sys.executable, "-c", COLLECT], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    lists = done.stdout.split("=" * 99)[:2]
    return [[line.partition("::test_")[2] for line in each.splitlines() if "::test_" in line] for each in lists]


def test_every_target_chart_row_and_layer_has_its_cases(collected):
    on_gpu, on_cpu = collected
    for targets, names in ((H100, on_gpu), (CPU, on_cpu)):
        for target in targets:
            count = sum(matches(target.cases, name) for name in names)
            assert count == target.mean_of if target.mean_of else count > 0, target
        for layer in (name for name in stretto.nn.__all__ if name[0].isupper()):
            assert any(matches(f"layer[{layer}-*]", name) for name in names), layer
    for pattern in (TASKS | KERNELS).values():
        assert any(matches(pattern, name) for name in on_gpu), pattern


def unchecked_races(source):
    """The functions that call `race` with no call of a check... or an assert..., and no assert, on an earlier line."""
    for function in (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        steps = [(x.lineno, ast.unparse(x.func).rpartition(".")[2]) for x in nodes if isinstance(x, ast.Call)]
        steps += [(x.lineno, "assert") for x in nodes if isinstance(x, ast.Assert)]
        relevant = [
            name for _, name in sorted(steps) if name == "race" or name.lstrip("_").startswith(("check", "assert"))
        ]
        if relevant[:1] == ["race"]:
            yield function.name


def test_every_race_follows_a_check():
    assert list(unchecked_races("def early():\n race()\n check()\ndef late():\n both.check()\n race()")) == ["early"]
    for file in (ROOT / "bench").glob("*.py"):
        assert not list(unchecked_races(file.read_text("utf-8"))), file.name
