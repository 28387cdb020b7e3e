"""Each task as a user of transformers would write it with care. It does not import Stretto.

As a command it is the peer of ours, and prints a line of JSON for each line of stdin:

    python -m bench.peers TASK FOLDER DEVICE DTYPE [GENERATION OPTIONS AS JSON]
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers

BATCH_SIZES = {"cpu": 16, "cuda": 128}
# For each task, its pipeline and options.
PIPELINES: dict[str, tuple[str, dict[str, Any]]] = {
    "classify": ("text-classification", dict(top_k=None)),
    "classify_images": ("image-classification", {}),
    "rerank": ("text-classification", dict(top_k=None)),
    "fill_mask": ("fill-mask", {}),
    "tag": ("token-classification", dict(aggregation_strategy="first")),
}

Scorer = Callable[[Sequence[Any]], list[Any]]  # gives each input's row of numbers


def padded(prompts: Sequence[list[int]], device: torch.device) -> dict[str, torch.Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, prompts)], True, -1, "left").to(device)
    return dict(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long())


def generator(folder: Any, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """A generating model and its tokenizer."""
    is_pair = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto_class = transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=dtype).to(device), transformers.AutoTokenizer.from_pretrained(
        folder
    )


def generate(model: Any, tokenizer: Any, prompts: Sequence[list[int]], **options: Any) -> list[str]:
    rows = model.generate(**padded(prompts, model.device), do_sample=False, pad_token_id=0, **options)
    return tokenizer.batch_decode(rows[:, -options["max_new_tokens"] :])


def chat(model: Any, tokenizer: Any, questions: Iterable[str], **options: Any) -> Iterator[str]:
    """The replies of one conversation. The cache is kept from turn to turn."""
    messages, cache = [], transformers.DynamicCache()
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        (reply,) = generate(model, tokenizer, [prompt], past_key_values=cache, **options)
        messages.append({"role": "assistant", "content": reply})
        yield reply


def scorer(task: str, folder: Any, device: torch.device, dtype: torch.dtype, compile_mode: str | None = None) -> Scorer:
    """Inputs run in batches sorted by length. Only embedding, which needs no pipeline, can be compiled."""
    run = _embedder(folder, device, dtype, compile_mode) if task == "embed" else _pipeline(task, folder, device, dtype)

    def in_order(inputs: Sequence[Any]) -> list[Any]:
        order = sorted(range(len(inputs)), key=lambda index: len("".join(inputs[index])))
        rows = dict(zip(order, run([inputs[index] for index in order]), strict=True))
        return [rows[index] for index in range(len(inputs))]

    return in_order


def _embedder(folder: Any, device: torch.device, dtype: torch.dtype, compile_mode: str | None) -> Scorer:
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(folder), BATCH_SIZES[device.type]
    model = transformers.AutoModel.from_pretrained(folder, dtype=dtype).to(device)
    if compile_mode:
        model = torch.compile(model, mode=compile_mode)
    padding = dict(padding=True, pad_to_multiple_of=32 if compile_mode else None)  # so that few shapes are compiled

    @torch.inference_mode()
    def run(texts: Sequence[str]) -> list[Any]:
        parts = []
        for start in range(0, len(texts), size):
            batch = tokenizer(texts[start : start + size], return_tensors="pt", **padding).to(device)
            states, mask = model(**batch).last_hidden_state, batch["attention_mask"][..., None]
            parts.append((states * mask).sum(1, dtype=torch.float32) / mask.sum(1))
        return list(torch.cat(parts).cpu().numpy())

    return run


def _pipeline(task: str, folder: Any, device: torch.device, dtype: torch.dtype) -> Scorer:
    name, options = PIPELINES[task]
    pipeline = transformers.pipeline(name, str(folder), device=device, dtype=dtype, **options)

    def run(inputs: Sequence[Any]) -> list[Any]:
        given = [dict(text=x[0], text_pair=x[1]) for x in inputs] if task == "rerank" else inputs
        results = pipeline(given, batch_size=BATCH_SIZES[device.type])
        if isinstance(results[0], dict):  # fill-mask unwraps a list of one
            results = [results]
        return [[item["score"] for item in result] for result in results]

    return run


def main(task: str, folder: str, device: str, dtype: str, options: str = "{}") -> None:
    lines, placement = sys.stdin.read().splitlines(), (folder, torch.device(device), getattr(torch, dtype))
    results: Iterable[Any]
    if task == "chat":
        results = chat(*generator(*placement), lines, **json.loads(options))
    elif task == "generate":
        model, tokenizer = generator(*placement)
        results = generate(model, tokenizer, tokenizer(lines)["input_ids"], **json.loads(options))
    else:
        results = scorer(task, *placement)([line.split("\t") for line in lines] if task == "rerank" else lines)
    for result in results:
        print(json.dumps(result, default=lambda numbers: numbers.tolist()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
