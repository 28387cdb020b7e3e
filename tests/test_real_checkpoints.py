import pytest
import torch
import transformers

import stretto
from tests.checkpoints import peer_tokens

pytestmark = pytest.mark.hub

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The meaning of life is", "Hi", "def fibonacci(n):\n", "A naïve fox wrote 狐 on the wall. " * 9]


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
def test_greedy_tokens_equal_transformers_alone_and_in_a_ragged_batch(name):
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = [peer_tokens(peer, tokenizer.encode(prompt), 16, eos_token_id=None) for prompt in PROMPTS]
    options = dict(max_new_tokens=16, ignore_eos=True)
    with stretto.Engine(name, dtype="float32", max_step_tokens=64, cache_tokens=1024) as engine:
        batch = engine.generate(PROMPTS, **options)
        assert [done.token_ids for done in batch] == expected
        assert [done.text for done in batch] == tokenizer.batch_decode(expected, skip_special_tokens=True)
        assert [engine.generate(prompt, **options) for prompt in PROMPTS] == batch
        if name == GPT2:
            assert batch[0].text.startswith(" not the same as the meaning of death.")
        else:
            conversation = [{"role": "user", "content": "What is the capital of France?"}]
            prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
            reply = engine.chat(conversation)
            assert (reply.token_ids, reply.finish_reason) == (peer_tokens(peer, prompt, 60)[:-1], "stop")
