"""`stretto embed` and `stretto classify`: one result for each input line, a block of lines at a time."""

import contextlib
import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import numpy as np
import rich.console
import rich.progress
import typer

from stretto.cli.flags import DEVICE_FLAGS, Flags, Model, with_flags
from stretto.cli.lines import read_lines, without_empty_end
from stretto.engine import Engine
from stretto.errors import InputError

BLOCK_LINES = 4096
ENCODING_FLAGS: Flags = DEVICE_FLAGS | {"max_step_tokens": (int, "The most tokens in a batch. Fewer need less memory.")}
Inputs = Annotated[list[str] | None, typer.Argument(help="Texts, or paths of images. Without any, lines are read.")]
InputFile = Annotated[Path | None, typer.Option("--input", help="A UTF-8 file of lines. The default is stdin.")]
Truncate = Annotated[bool, typer.Option("--truncate", help="Cut a text that is too long, instead of stopping.")]


@with_flags(Engine=ENCODING_FLAGS)
def embed(
    model: Model,
    texts: Inputs = None,
    file: InputFile = None,
    output: Annotated[Path | None, typer.Option(help="A .npy or JSON Lines file. The default is stdout.")] = None,
    truncate: Truncate = False,
    **flags: Any,
) -> None:
    """Embed each input."""
    inputs = _inputs(texts, file, output)
    with Engine(model, **flags) as engine, _open(output) as sink:
        blocks = _results(inputs, lambda block: engine.embed(block, truncate))
        if output is not None and output.suffix == ".npy":
            _write_npy(sink, blocks, width=engine.embed([]).shape[1])
        else:
            _write_lines(sink, ({"embedding": row} for block in blocks for row in block.tolist()))


@with_flags(Engine=ENCODING_FLAGS)
def classify(
    model: Model,
    inputs: Inputs = None,
    file: InputFile = None,
    output: Annotated[Path | None, typer.Option(help="A JSON Lines file. The default is stdout.")] = None,
    pairs: Annotated[bool, typer.Option("--pairs", help="Each input is two texts with a tab between them.")] = False,
    top_k: Annotated[int, typer.Option(help="The most labels to list for each input.")] = 5,
    truncate: Truncate = False,
    **flags: Any,
) -> None:
    """Classify each input."""

    def run(block: list[str]) -> Any:
        for index, line in enumerate(block if pairs else ()):
            if line.count("\t") != 1:
                raise InputError(index, "must be two texts with one tab between them")
        return engine.classify([line.split("\t") for line in block] if pairs else block, truncate, top_k=top_k)

    if output is not None and output.suffix == ".npy":
        raise typer.BadParameter("classify writes JSON Lines, not .npy")
    lines = _inputs(inputs, file, output)
    if pairs:
        lines = without_empty_end(lines)
    with Engine(model, **flags) as engine:
        run([])  # a model with no such head is refused before any file is made
        ranked = ([*map(dataclasses.asdict, result)] for block in _results(lines, run) for result in block)
        with _open(output) as sink:
            _write_lines(sink, ({"label": x[0]["label"], "score": x[0]["score"], "labels": x} for x in ranked))


def _inputs(arguments: list[str] | None, file: Path | None, output: Path | None) -> Iterator[str]:
    if arguments and file:
        raise typer.BadParameter("give either inputs or --input")
    if file and output and output.exists() and output.samefile(file):
        raise typer.BadParameter("--output would replace --input")
    if output and output.suffix in (".npz", ".csv", ".tsv", ".parquet", ".pt"):
        raise typer.BadParameter(f"--output is written as .npy or JSON Lines, not {output.suffix}")
    return iter(arguments or read_lines(file))


def _results(inputs: Iterator[str], run: Callable[[list[str]], Any]) -> Iterator[Any]:
    """Each block's results. At a bad input, the results of all before it come first, and then the error."""
    start, done, console = time.perf_counter(), 0, rich.console.Console(stderr=True)
    columns = (rich.progress.BarColumn(), "{task.completed:,} inputs", rich.progress.TimeElapsedColumn())
    with rich.progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        bar = progress.add_task("", total=None)
        while True:
            block: list[str] = []
            failure: ValueError | None = None
            try:
                block.extend(itertools.islice(inputs, BLOCK_LINES))
            except ValueError as error:
                failure = error
            while True:
                try:
                    results = run(block)
                    break
                except InputError as error:
                    block, failure = block[: error.index], ValueError(f"Line {done + error.index + 1} {error.problem}")
            yield results
            done += len(block)
            progress.update(bar, completed=done)
            if failure:
                raise failure
            if len(block) < BLOCK_LINES:
                break
    seconds = time.perf_counter() - start
    print(f"{done} inputs in {seconds:.2f} s: {done / seconds:.1f} a second", file=sys.stderr)


@contextlib.contextmanager
def _open(output: Path | None) -> Iterator[BinaryIO]:
    """A file gets its name only once it is whole, so a failed run neither passes for one nor replaces one."""
    if output is None:
        yield sys.stdout.buffer
        return
    if output.exists() and not output.is_file():  # a pipe or a device is written to, never replaced
        with output.open("wb") as sink:
            yield sink
        return
    output = output.resolve()
    partial = output.with_stem(f"{output.stem}.partial")
    with partial.open("wb") as sink:
        try:
            yield sink
        except BaseException:
            print(f"The results so far are in {partial}", file=sys.stderr)
            raise
    partial.replace(output)


def _write_lines(sink: BinaryIO, records: Iterable[dict[str, Any]]) -> None:
    sink.writelines(f"{json.dumps(record)}\n".encode() for record in records)
    sink.flush()


def _write_npy(sink: BinaryIO, blocks: Iterable[Any], width: int) -> None:
    """NumPy pads a header so that the number of rows can grow in place."""
    rows = 0
    for block in itertools.chain([np.empty((0, width), np.float32)], blocks):
        rows += len(block)
        sink.write(block.tobytes())
        sink.seek(0)
        np.lib.format.write_array_header_1_0(
            sink, {"descr": block.dtype.str, "fortran_order": False, "shape": (rows, width)}
        )
        sink.seek(0, 2)
