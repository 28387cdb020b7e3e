"""Inputs from a file or stdin, one a line."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # an undecodable byte, or the NUL that UTF-16 with no mark is full of


def read_lines(file: Path | None) -> Iterator[str]:
    """UTF-8, with or without a byte-order mark, and with any line ending. None reads stdin."""
    if file is None:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    with (
        contextlib.nullcontext(sys.stdin)
        if file is None
        else file.open(encoding="utf-8-sig", errors="surrogateescape") as lines
    ):
        for number, line in enumerate(lines, 1):
            if found := _NOT_TEXT.search(line):
                detail = " text: it holds a NUL" if found[0] == "\0" else ""
                raise ValueError(f"Line {number} of {file or 'the input'} is not UTF-8{detail}")
            yield line.removesuffix("\n")


def without_empty_end(lines: Iterator[str]) -> Iterator[str]:
    """Drops the empty lines that editors leave at the end. Those before other lines stay, and so do their numbers."""
    empty = 0
    for line in lines:
        if line:
            yield from [*[""] * empty, line]
        empty = 0 if line else empty + 1
