"""Embedding through `Engine`, from text, beside sentence-transformers and transformers."""

import numpy as np
import pytest
import sentence_transformers
import tokenizers
import torch
import transformers

import stretto
from bench.harness import DEVICE, ON_GPU, Run, cases, eager, limit, race
from bench.report import OURS

SHAPES = {"bert-base": {}, "minilm": dict(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)}
# A case is a shape, the number of texts, and their least and greatest length.
TARGETS = {("bert-base", 1, 32, 32): "290 µs", ("bert-base", 2048, 8, 256): "3,000,000"} if ON_GPU else {}
if ON_GPU:
    CASES = [*TARGETS, ("bert-base", 5, 11, 190), ("minilm", 20000, 3, 40)]
else:
    CASES = [("bert-base", 1, 32, 32), ("bert-base", 32, 8, 256), ("minilm", 1, 12, 12), ("minilm", 512, 3, 40)]


def write_checkpoint(shape, folder):
    config = transformers.BertConfig(**SHAPES[shape])
    transformers.BertModel(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({f"w{i}": i for i in range(1, config.vocab_size)} | {"[PAD]": 0}, unk_token="w1")
    )
    words.normalizer, words.pre_tokenizer = (
        tokenizers.normalizers.BertNormalizer(),
        tokenizers.pre_tokenizers.BertPreTokenizer(),
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", model_max_length=512
    ).save_pretrained(folder)


def by_transformers(model, tokenizer, texts, batch_size=128):
    """Sorted by length, and padded to a multiple of 32 on a GPU, so that few shapes are compiled."""
    order, parts = np.argsort([len(text) for text in texts]), []
    for start in range(0, len(texts), batch_size if ON_GPU else 16):
        chosen = [texts[index] for index in order[start : start + (batch_size if ON_GPU else 16)]]
        batch = tokenizer(chosen, padding=True, pad_to_multiple_of=32 if ON_GPU else None, return_tensors="pt").to(
            DEVICE
        )
        with torch.inference_mode():
            states, mask = model(**batch).last_hidden_state, batch["attention_mask"][..., None]
            parts.append((states * mask).sum(1, dtype=torch.float32) / mask.sum(1))
    return torch.cat(parts).cpu().numpy()[np.argsort(order)]


@pytest.mark.parametrize(("shape", "count", "shortest", "longest"), cases(CASES, TARGETS))
def test_embed(shape, count, shortest, longest, tmp_path, benchmark):
    write_checkpoint(shape, tmp_path)
    lengths = torch.randint(shortest, longest + 1, (count,)).tolist()
    texts = [" ".join(f"w{token}" for token in torch.randint(2, 30000, (length,)).tolist()) for length in lengths]
    engine, tokenizer = stretto.Engine(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    peer = transformers.AutoModel.from_pretrained(tmp_path, dtype=engine.dtype).to(DEVICE)
    sentences = sentence_transformers.SentenceTransformer(str(tmp_path), device=str(DEVICE)).to(engine.dtype)
    calls = {
        OURS: lambda: engine.embed(texts),
        "sentence-transformers": lambda: sentences.encode(texts, batch_size=128 if ON_GPU else 16),
        "transformers": lambda: by_transformers(peer, tokenizer, texts),
    }
    if ON_GPU and not Run.quick:
        torch.compiler.reset()
        compiled = torch.compile(peer, mode="reduce-overhead" if count == 1 else "default")
        calls["transformers compiled"] = lambda: by_transformers(compiled, tokenizer, texts)
    expected = calls["sentence-transformers"]()
    for call in calls.values():
        np.testing.assert_allclose(call(), expected, atol=0.03 if ON_GPU else 1e-4)

    weights, spec = sum(x.numel() for x in engine.model.body.blocks.parameters()), engine.model.spec.body
    flops = 2 * weights * sum(lengths) + 4 * spec.width * len(spec.layers) * sum(length**2 for length in lengths)
    least = limit(engine.dtype, weights * engine.dtype.itemsize, flops)
    trials = {name: eager(call, 1 if count > 8 else 100 if ON_GPU else 10) for name, call in calls.items()}
    target = TARGETS.get((shape, count, shortest, longest))
    race(benchmark, trials, rounds=3, work=sum(lengths) if count > 8 else None, least_seconds=least, target=target)
