"""From process start to the first token of `stretto generate`, with GPT-2-sized files on disk."""

import os
import subprocess
import sys
import tempfile
import time

import pytest
import tokenizers
import transformers

from bench.decoders import config_of
from bench.harness import DEVICE, ON_GPU, race
from bench.report import OURS

PROMPT = "w1 w2 w3 w4 w5"
PEER = """
import sys, transformers
folder, prompt, device = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
ids = model.generate(**tokenizer(prompt, return_tensors="pt").to(device), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1:]), flush=True)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("gpt2"), config_of("gpt2")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def first_output(*arguments, **environment):
    start = time.perf_counter()
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen([sys.executable, *arguments], env=os.environ | environment, **pipes) as process:
        first, seconds = os.read(process.stdout.fileno(), 64), time.perf_counter() - start
        errors = process.communicate()[1]
    assert process.returncode == 0, errors.decode()
    assert first.strip().startswith(b"w")
    return seconds


@pytest.mark.quick
@pytest.mark.parametrize("triton_cache", ["warm", pytest.param("empty", marks=pytest.mark.gpu)])
def test_startup(triton_cache, folder, benchmark):
    def ours():
        with tempfile.TemporaryDirectory() as empty:
            cache = dict(TRITON_CACHE_DIR=empty) if triton_cache == "empty" else {}
            return first_output("-m", "stretto", "generate", folder, PROMPT, "--max-new-tokens", "8", **cache)

    trials = {OURS: ours, "transformers": lambda: first_output("-c", PEER, folder, PROMPT, DEVICE.type)}
    target = {"warm": "5 s", "empty": "20 s"}[triton_cache]
    race(benchmark, trials, rounds=1 if ON_GPU else 3, target=target if ON_GPU else None)
