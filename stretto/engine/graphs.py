"""CUDA graphs of decoding steps, one for each bucket of batch size and context length."""

import bisect
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stretto.engine.inputs import Shape
from stretto.engine.limits import Limits

SHORT_CONTEXT = 1024  # up to here a graph launches few attention programs, since more would find no keys
_capture_lock = threading.Lock()  # engines share a capture stream


def row_buckets(limits: Limits) -> list[int]:
    rows = (1, 2, 4, 8, 16, 32, 48, *range(64, limits.batch_size, 32))
    return [*(count for count in rows if count < limits.batch_size), limits.batch_size]


class Graphs:
    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._device = device
        self._row_buckets = row_buckets(limits)
        self._context_buckets = sorted({min(SHORT_CONTEXT, limits.context), limits.context})
        self._pool: Any = None
        self.replays: dict[Shape, Callable[[], Tensor]] = {}

    def bucket(self, rows: int, context: int) -> Shape:
        """The smallest captured shape that holds a decoding step."""
        rows = self._row_buckets[bisect.bisect_left(self._row_buckets, rows)]
        return Shape(
            rows, rows, rows, rows, 1, self._context_buckets[bisect.bisect_left(self._context_buckets, context)]
        )

    def buckets(self) -> list[Shape]:
        """Largest first: the smaller graphs then fit in the memory that it leaves in their shared pool."""
        return [self.bucket(rows, context) for rows in self._row_buckets[::-1] for context in self._context_buckets]

    def capture(self, shape: Shape, step: Callable[[], Tensor]) -> None:
        """Record `step`, which must have run once. A replay's result lasts until the next replay of any shape."""
        graph = torch.cuda.CUDAGraph()
        stream = _capture_stream(self._device)
        with _capture_lock, torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        self._pool, self.replays[shape] = graph.pool(), replay

    def clear(self) -> None:
        self.replays.clear()
        self._pool = None


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process: cuBLAS keeps a workspace for every stream that it has ever run on."""
    return torch.cuda.Stream(device)
