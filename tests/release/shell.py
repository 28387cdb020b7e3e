"""Runs commands as a user types them."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 900  # seconds, after which a command is taken to hang


def environment(python=None):
    """That of a user of this Python. With none, it is the tests' own Python, and it imports this checkout."""
    inherited = ("TRITON_INTERPRET", "STRETTO_", "PYTEST_", "PYTHONPATH", "MAKEFLAGS", "MAKELEVEL")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    if python is None:
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    if "PYTEST_XDIST_WORKER" in os.environ:
        variables["OMP_NUM_THREADS"] = "1"
    variables["PATH"] = os.pathsep.join([str(Path(python or sys.executable).parent), variables["PATH"]])
    return variables


def _bash(script):
    # Where the package is importable but not installed, as in `make gpu-check`, there is no command of its name.
    prelude = 'command -v stretto > /dev/null || stretto() { python -m stretto "$@"; }'
    return ["bash", "-e", "-o", "pipefail", "-c", f"{prelude}\n{script}"]


def run(script, folder, variables, stdin="", status=0):
    """Gives the finished process, once its exit status is the expected one."""
    done = subprocess.run(
        _bash(script), cwd=folder, env=variables, input=stdin, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == status, f"{script}\nexited with {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done


@contextlib.contextmanager
def serving(command, folder, variables):
    """Runs a `stretto serve` command on a free port in place of its own, and gives that port."""
    script = _bash(f"{command} --port 0")
    with subprocess.Popen(
        script, cwd=folder, env=variables, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as server:
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)/v1", said)):
                said += (line := server.stderr.readline())
                assert line, f"{command}\nended before it listened on loopback:\n{said}"
            yield int(address[1])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, 9)  # the shell and its child
