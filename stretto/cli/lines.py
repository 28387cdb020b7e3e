"""Inputs from a file or stdin, one a line."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path


def read_lines(file: Path | None) -> Iterator[str]:
    """UTF-8, with or without a byte-order mark, and with any line ending. None reads stdin."""
    if file is None:
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    with contextlib.nullcontext(sys.stdin) if file is None else file.open(encoding="utf-8-sig") as lines:
        try:
            for line in lines:
                if "\0" in line:  # UTF-16 with no byte-order mark is valid UTF-8, full of these
                    raise UnicodeError("it holds NUL characters")
                yield line.removesuffix("\n")
        except UnicodeError as error:
            raise ValueError(f"{file or 'The input'} is not UTF-8: {error}") from error
