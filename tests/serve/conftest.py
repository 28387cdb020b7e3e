import functools
import importlib.util
import shutil

import pytest

import stretto
from tests.checkpoints import edit_json

if not all(map(importlib.util.find_spec, ["fastapi", "uvicorn", "prometheus_client", "llguidance", "openai"])):
    collect_ignore_glob = ["test_*.py"]

MODELS = {"org/llama": "llama", "t5": "t5", "bert": "bert-classes", "scorer": "bert-scorer", "vit": "vit-classes"}
EOS = 0


@pytest.fixture(scope="session")
def folder(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name, variant in MODELS.items():
        shutil.copytree(checkpoint(variant), folder / name)
    edit_json(folder / "org/llama/generation_config.json", eos_token_id=EOS)
    return folder


@pytest.fixture(scope="session")
def server(folder):
    """The real command. Its cache is small, so that busy moments preempt."""
    from tests.serve.servers import in_a_process

    with in_a_process(folder, *MODELS, "--device", "cpu", "--cache-tokens", 1024) as server:
        yield server


@pytest.fixture(scope="session")
def direct(folder):
    """Gives an `Engine` for one of the server's models, to say what the answers should be."""
    return functools.cache(lambda name="org/llama": stretto.Engine(folder / name, "cpu"))
