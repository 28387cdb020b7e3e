"""`stretto generate` and `stretto chat`."""

import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import rich.console
import rich.progress
import typer

from stretto.cli.flags import ENGINE_FLAGS, GENERATION_FLAGS, Model, with_flags
from stretto.cli.lines import read_lines
from stretto.engine import Completion, Engine, Generation
from stretto.errors import GenerationError


@with_flags(Generation=GENERATION_FLAGS, Engine=ENGINE_FLAGS)
def generate(
    model: Model,
    prompts: Annotated[list[str] | None, typer.Argument(help="The text to continue.")] = None,
    prompts_file: Annotated[Path | None, typer.Option(help="A UTF-8 file with one prompt a line.")] = None,
    n: Annotated[int, typer.Option("--n", help="Sequences for each prompt.")] = 1,
    logprobs: Annotated[int | None, typer.Option(help="Report logprobs, with this many alternatives.")] = None,
    **flags: Any,
) -> None:
    """Stream the continuation of a prompt. Several prompts, a file, --n or --logprobs give JSON Lines instead."""
    if bool(prompts) == (prompts_file is not None):
        raise typer.BadParameter("give either a prompt or --prompts-file")
    batch = prompts or _read_prompts(prompts_file)
    with _open(model, flags) as engine:
        if prompts and len(prompts) == 1 and n == 1 and logprobs is None:
            _show(engine.stream(prompts[0], **flags))
        else:
            generations = engine.submit_all(batch, **{"n": n, "logprobs": logprobs} | flags)  # --option may set these
            _write_lines([prompt for prompt in batch for _ in range(len(generations) // len(batch))], generations)


@with_flags(Generation=GENERATION_FLAGS, Engine=ENGINE_FLAGS)
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    **flags: Any,
) -> None:
    """Talk to a model. Each line of stdin is a message, and the end of input ends the chat."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    lines = read_lines(None)
    with _open(model, flags) as engine:
        # A missing template or a bad flag should show before the user has typed anything.
        engine.submit(engine.chat_prompt([*messages, {"role": "user", "content": "Hi"}]), **flags).close()
        while (line := _ask(lines)) is not None:
            if not line.strip():
                continue
            question = {"role": "user", "content": line}
            try:
                reply = _show(engine.stream(engine.chat_prompt([*messages, question]), **flags))
            except ValueError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"Error: {error}", file=sys.stderr)  # the conversation is kept, less this message
            else:
                messages += [question, {"role": "assistant", "content": reply.text}]


def _open(model: str, flags: dict[str, Any]) -> Engine:
    """Takes the engine's flags out of `flags`, and leaves the generation options there."""
    for setting in flags.pop("option") or ():
        name, _, value = setting.partition("=")
        try:
            name = name.replace("-", "_")
            flags[name] = json.loads(value, object_hook=_by_token_id if name == "logit_bias" else None)
        except ValueError:
            raise typer.BadParameter(f"--option takes NAME=JSON, not {setting!r}") from None
    return Engine(model, **{name: flags.pop(name) for name in ENGINE_FLAGS})


def _by_token_id(bias: dict[str, Any]) -> dict[int, Any]:
    return {int(token): amount for token, amount in bias.items()}


def _read_prompts(file: Path | None) -> list[str]:
    lines = "\n".join(read_lines(file)).rstrip("\n").split("\n")
    if "" in lines:
        raise ValueError(f"Line {lines.index('') + 1} of {file} is empty")
    return lines


def _ask(lines: Iterator[str]) -> str | None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return next(lines, None)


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
    rate = f", then {(count - 1) / seconds:.1f} tokens/s" if count > 1 and result.score is None else ""
    guessed = f", {result.accepted_draft_tokens} of them guessed" if result.accepted_draft_tokens else ""
    print(f"{count} tokens{guessed}: the first in {first - start:.2f} s{rate}", file=sys.stderr)
    return result


def _write_lines(prompts: list[str], generations: list[Generation]) -> None:
    """Each line goes out as soon as those before it have, so an interrupt keeps them. A failure spoils only its own."""
    start, tokens, failure = time.perf_counter(), 0, None
    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(console=console, redirect_stdout=False, disable=sys.stdout.isatty()) as bar:
        for prompt, generation in zip(prompts, bar.track(generations, description="Generating"), strict=True):
            try:
                fields = dataclasses.asdict(generation.result())
                tokens += len(fields["token_ids"])
            except GenerationError as error:
                fields, failure = {"error": str(error)}, failure or error
            print(json.dumps({"prompt": prompt} | {name: x for name, x in fields.items() if x is not None}), flush=True)
    seconds = time.perf_counter() - start
    print(f"{tokens} tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s", file=sys.stderr)
    if failure:
        raise failure
