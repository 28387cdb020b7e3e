import signal

import pytest

from tests.checkpoints import EVERY_VARIANT
from tests.engine.conftest import make_engine  # noqa: F401

# The arguments of `Engine` that every stress test of generation runs with. A variant's name stands for its folder.
SETTINGS = {
    "plain": {},
    "ngram": dict(speculate="ngram"),
    "draft": dict(speculate="llama"),
    "int8": dict(quantize="int8"),
}


@pytest.fixture(params=SETTINGS)
def settings(request, checkpoint):
    return {name: checkpoint(x) if x in EVERY_VARIANT else x for name, x in SETTINGS[request.param].items()}


@pytest.fixture
def interruptible():
    """A shell starts its background jobs, and so perhaps these tests and their children, with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
