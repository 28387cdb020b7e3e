"""The `stretto` command. Results go to stdout; progress and speed go to stderr."""

import dataclasses
import importlib.metadata
import inspect
import json
import platform
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import stretto
from stretto.engine import Completion, Engine, Generation
from stretto.errors import GenerationError
from stretto.kernels import OPS, backend
from stretto.models.devices import resolve_device, resolve_dtype

app = typer.Typer(help="Fast generation on Triton kernels.", no_args_is_help=True, add_completion=False)
Model = Annotated[str, typer.Argument(help="A Hugging Face Hub name or a folder.")]

ENGINE_FLAGS: dict[str, tuple[Any, str]] = {
    "device": (str, "cpu, cuda or cuda:N. The default is the GPU, if there is one."),
    "dtype": (str, "float32, float16 or bfloat16. The default is 16 bits on a GPU and float32 on a CPU."),
    "max_context": (int, "The most tokens in a sequence."),
    "max_batch_size": (int, "The most sequences that run at once."),
    "cache_tokens": (int, "The size of the KV cache."),
}
GENERATION_FLAGS: dict[str, tuple[Any, str]] = {
    "max_new_tokens": (int, "The most tokens to generate."),
    "min_new_tokens": (int, "Ban the end-of-sequence token until this many are generated."),
    "temperature": (float, "Sample at this temperature. 0 is greedy."),
    "top_k": (int, "Sample from the k likeliest tokens."),
    "top_p": (float, "Sample from the likeliest tokens that hold this much probability."),
    "min_p": (float, "Sample from the tokens at least this likely, relative to the best."),
    "repetition_penalty": (float, "Above 1, discourages tokens of the prompt and the output."),
    "presence_penalty": (float, "Subtracted from the logit of each token already generated."),
    "frequency_penalty": (float, "Subtracted once for each time that a token was generated."),
    "stop": (list[str], "Stop before this text. May be repeated."),
    "seed": (int, "Makes sampling repeatable."),
    "ignore_eos": (bool, "Go on past end-of-sequence tokens."),
}


def generating_command(command: Callable[..., None]) -> None:
    """Register a command that takes the engine's and generation's flags in its `**flags`."""
    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())[:-1]
    for panel, flags in (("Generation", GENERATION_FLAGS), ("Engine", ENGINE_FLAGS)):
        for name, (kind, text) in flags.items():
            option = typer.Option(f"--{name.replace('_', '-')}", help=text, rich_help_panel=panel)
            annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command()(command)


@generating_command
def generate(
    model: Model,
    prompts: Annotated[list[str] | None, typer.Argument(help="The text to continue.")] = None,
    prompts_file: Annotated[Path | None, typer.Option(help="A UTF-8 file with one prompt a line.")] = None,
    n: Annotated[int, typer.Option("--n", help="Samples for each prompt.")] = 1,
    logprobs: Annotated[int | None, typer.Option(help="Report logprobs, with this many alternatives.")] = None,
    **flags: Any,
) -> None:
    """Stream the continuation of a prompt. Several prompts, a file, --n or --logprobs give JSON Lines instead."""
    if bool(prompts) == (prompts_file is not None):
        raise typer.BadParameter("give either a prompt or --prompts-file")
    batch = prompts or _read_lines(prompts_file or Path())
    with _open(model, flags) as engine:
        if prompts and len(prompts) == 1 and n == 1 and logprobs is None:
            _show(engine.stream(prompts[0], **flags))
            return
        start, failure = time.perf_counter(), None
        try:
            results = engine.generate(batch, progress=True, n=n, logprobs=logprobs, **flags)
        except GenerationError as error:
            results, failure = error.results, error
        seconds, tokens = time.perf_counter() - start, 0
        for prompt, samples in zip(batch, results, strict=True):
            for sample in samples if n > 1 else [samples]:
                fields = dataclasses.asdict(sample) if sample else {"error": str(failure)}
                print(json.dumps({"prompt": prompt} | {name: x for name, x in fields.items() if x is not None}))
                tokens += len(sample.token_ids) if sample else 0
        print(f"{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s", file=sys.stderr)
        if failure:
            raise failure


@generating_command
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    **flags: Any,
) -> None:
    """Talk to a model. Each line of stdin is a message, and the end of input ends the chat."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    sys.stdin.reconfigure(encoding="utf-8-sig")  # type: ignore[union-attr]
    with _open(model, flags) as engine:
        # A missing template or a bad flag should show before the user has typed anything.
        engine.submit(engine.chat_prompt([*messages, {"role": "user", "content": "Hi"}]), **flags).close()
        while line := _ask():
            if not line.strip():
                continue
            question = {"role": "user", "content": line.rstrip("\r\n")}
            try:
                reply = _show(engine.stream(engine.chat_prompt([*messages, question]), **flags))
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"Error: {error}", file=sys.stderr)  # the conversation is kept, less this message
            else:
                messages += [question, {"role": "assistant", "content": reply.text}]


@app.command()
def info(
    device: Annotated[str | None, typer.Option(help=ENGINE_FLAGS["device"][1])] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, float16 or bfloat16.")] = None,
) -> None:
    """Show the device, the versions in use, and the path that each op takes."""
    target = resolve_device(device)
    rows = {"stretto": stretto.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    rows["triton"] = importlib.metadata.version("triton") if backend.HAS_TRITON else "not installed"
    if target.type == "cuda":
        gpu = torch.cuda.get_device_properties(target)
        rows["cuda"] = str(torch.version.cuda)
        rows["device"] = f"{target}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    else:
        rows["device"] = f"cpu: {platform.machine()}, {torch.get_num_threads()} threads"
    path = backend.path_for(target, resolve_dtype(dtype, torch.float32))
    for op, limits in OPS.items():
        exceptions = [f"(or {limit})" for limit in limits] if path is backend.Path.TRITON else []
        rows[op] = " ".join([path, *exceptions])
    for name, value in rows.items():
        print(f"{name:16} {value}")


def main() -> None:
    try:
        app()
    except (ValueError, OSError, MemoryError, GenerationError) as error:
        sys.exit(f"Error: {error}")


def _open(model: str, flags: dict[str, Any]) -> Engine:
    """Takes the engine's flags out of `flags`, which leaves the generation options."""
    return Engine(model, **{name: flags.pop(name) for name in ENGINE_FLAGS})


def _read_lines(file: Path) -> list[str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8: {error}") from error
    if "" in lines:
        raise ValueError(f"Line {lines.index('') + 1} of {file} is empty")
    return lines


def _ask() -> str:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()


def _show(generation: Generation) -> Completion:
    """Stream to stdout, and then report the speed. Prefill, and any compilation for it, is reported apart."""
    start = time.perf_counter()
    generation.wait(tokens=1)
    first = time.perf_counter()
    for piece in generation:
        print(piece, end="", flush=True)
    seconds, result = time.perf_counter() - first, generation.result()
    print(flush=True)
    count = len(result.token_ids)
    rate = f", then {(count - 1) / seconds:.1f} tokens/s" if count > 1 else ""
    print(f"{count} tokens: the first in {first - start:.2f} s{rate}", file=sys.stderr)
    return result
