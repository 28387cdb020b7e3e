"""The server's threads on one GPU. Every other test of the server runs on a CPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.serve.servers import eventually, in_a_process
from tests.serve.test_generating import LLAMA


@pytest.mark.gpu
def test_two_models_stream_and_embed_at_once(folder, direct, tmp_path):
    prompts = ["the " + "fox " * count for count in range(24)]
    texts = [done.text for done in direct().generate(prompts, max_new_tokens=20)]
    rows = {name: direct(name).embed(prompts) for name in (LLAMA, "bert")}

    def act(at):
        request = dict(model=str(folder / LLAMA), prompt=prompts[at], max_tokens=20, temperature=0, stream=True)
        chunks = server.client.completions.create(**request)
        for name, expected in rows.items():
            answer = server.client.embeddings.create(model=str(folder / name), input=prompts[at])
            np.testing.assert_allclose(answer.data[0].embedding, expected[at], atol=1e-4)
        assert "".join(chunk.choices[0].text for chunk in chunks) == texts[at]

    flags = "--device", "cuda", "--dtype", "float32", "--max-batch-size", 4
    with in_a_process(tmp_path, folder / LLAMA, folder / "bert", *flags, patience=900) as server:
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(act, range(len(prompts))))
        eventually(server.is_idle)
