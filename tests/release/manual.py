"""Finds the code in the README and docs/, and runs one page of it: `python -m tests.release.manual PAGE`.

A page's blocks run in order, in the current folder. Its Python blocks share their names, and a server that it starts
stays up until the page ends.
"""

import contextlib
import itertools
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from tests.release import shell

PAGES = [shell.ROOT / "README.md", *sorted(shell.ROOT.glob("docs/**/*.md"))]
SHELLS, ILLUSTRATIONS = ("console", "sh", "bash", "shell"), ("", "text", "json")
FENCE = re.compile(r"^( *)(```|~~~) *(\S*)[^\n]*\n(.*?)^\1\2 *$", re.MULTILINE | re.DOTALL)
DOCUMENTED_ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):\d+")

# What a page cannot run as it stands in CI, by how it starts or what it imports, and the test that covers it instead.
INSTALLS, SUITES = r"(pip install|make (demo|test))\b", r"(pytest|make (bench|gpu-check|memcheck|release-check))\b"
ELSEWHERE = {
    INSTALLS: "tests/release/test_install.py::test_every_install_command_of_the_manual_is_tried",
    SUITES: "tests/release/test_manual.py::test_a_command_that_runs_tests_or_benchmarks_selects_some",
    r"torchrun ": "tests/examples/test_transformer_examples.py::test_ddp_and_fsdp_agree_on_two_cpu_processes",
    r"from ray |unshare .*test_replicas": "tests/serve/test_replicas.py::test_two_replicas_share_the_requests",
    r"from langchain_openai ": "tests/serve/test_clients.py::test_langchain",
    r"lm_eval ": "tests/serve/test_clients.py::test_lm_eval_scores_as_it_does_through_transformers",
    r"python -m bench\.report\b": "tests/bench/test_report.py::test_publishing_a_run",  # it rewrites docs/
}


class Code(NamedTuple):
    """A Python block, an illustration, or one line of a shell block with its continuations."""

    language: str
    text: str
    line: int

    def has(self, pattern):
        return bool(re.search(f"^(?:{pattern})", self.text, re.MULTILINE))

    @property
    def runs_here(self):
        return self.language not in ILLUSTRATIONS and not any(map(self.has, ELSEWHERE))


def code_of(page):
    source = page.read_text()
    for fence in FENCE.finditer(source):
        language, text, line = fence[3], textwrap.dedent(fence[4]), source.count("\n", 0, fence.start(4)) + 1
        if language not in SHELLS:
            yield Code(language, text, line)
            continue
        for command in re.finditer(r"^(?:.*\\\n)*.+", text, re.MULTILINE):
            yield Code("shell", command[0], line + text.count("\n", 0, command.start()))


def commands_like(pattern):
    """The distinct commands of the whole manual that start so, without their comments."""
    found = (code for page in PAGES for code in code_of(page) if code.language == "shell" and code.has(pattern))
    return sorted({without_comment(code.text) for code in found})


def without_comment(command):
    return re.sub(r"\s+# .*", "", command)


def run_page(page):
    names, port = {"__name__": "__main__"}, None

    def aimed(text):
        """Only the server that the page itself started is ever called."""
        assert port or not DOCUMENTED_ADDRESS.search(text), f"{page.name} calls a server before it starts one"
        return DOCUMENTED_ADDRESS.sub(f"127.0.0.1:{port}", text)

    def kind_of(code):
        return "server" if code.language == "shell" and code.has("stretto serve ") else code.language

    with contextlib.ExitStack() as servers:
        for kind, group in itertools.groupby((code for code in code_of(page) if code.runs_here), kind_of):
            if kind == "shell":
                shell.run(aimed("\n".join(code.text for code in group)), ".", os.environ, stdin="What is 2 + 2?\n")
                continue
            for code in group:
                if kind == "server":
                    servers.close()
                    port = servers.enter_context(shell.serving(without_comment(code.text), ".", os.environ))
                else:
                    assert kind == "python", f"Line {code.line} of {page.name} is {kind}, which no test can run"
                    exec(compile("\n" * (code.line - 1) + aimed(code.text), str(page), "exec"), names)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
