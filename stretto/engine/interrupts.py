"""Lets Ctrl-C take effect between steps, where no lock is held and no request or graph is half made."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self


class HeldInterrupt:
    """Holds a first SIGINT back until the block ends. A second one goes through, for a user who will not wait."""

    def __init__(self) -> None:
        self.pending = False
        self._handler: Callable[[int, FrameType | None], object] | None = None

    def __enter__(self) -> Self:
        # Only the main thread is ever interrupted, and only by a handler written in Python.
        if threading.current_thread() is threading.main_thread() and callable(own := signal.getsignal(signal.SIGINT)):
            self._handler = own
            signal.signal(signal.SIGINT, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self.pending:
                self._handler(signal.SIGINT, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        assert self._handler is not None
        self.pending = not self.pending
        if not self.pending:
            self._handler(number, frame)
