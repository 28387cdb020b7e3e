"""CUDA graphs of a model's work, which last for as long as its weights stay where they are."""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.attention.op import head_limit
from stretto.models.transformer import Transformer

_capture_lock = threading.Lock()  # engines share a capture stream


class Graphs:
    def __init__(self, model: Transformer, wanted: bool, draft: Transformer | None = None) -> None:
        self._models, self._device = [model, draft] if draft else [model], model.device
        self.on_kernels = backend.path_for(self._device, model.dtype) is backend.Path.TRITON
        # The references read lengths on the host, so only work made of our kernels can be captured.
        narrow_heads = not any(head_limit(each.spec.body.head_size) for each in self._models)
        self.enabled = wanted and self._device.type == "cuda" and self.on_kernels and narrow_heads
        self.replays: dict[Hashable, Callable[[], Tensor]] = {}
        self._pool: Any = None
        self._weights: list[Tensor] = []  # held, so that a graph never outlives the memory that it reads
        self._tables: list[dict[str, Any]] = []
        self._entries: list[Any] = []
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._versions: list[int] = []
        self.notice_new_weights()

    def capture(self, key: Hashable, work: Callable[[], Tensor]) -> None:
        """Record `work`, which must have run once. A replay's result lasts until the next replay of any graph here."""
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        with _capture_lock:
            # cuBLAS's workspace for the stream must lie in this pool, and serve no graph of another: it goes with them.
            torch._C._cuda_clearCublasWorkspaces()
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                result = work()
            torch._C._cuda_clearCublasWorkspaces()

        def replay() -> Tensor:
            graph.replay()
            return result

        self._pool, self.replays[key] = graph.pool(), replay

    def notice_new_weights(self) -> bool:
        """Whether the weights have changed since the last call. If they have moved, the graphs are dropped."""
        # Walking the modules takes as long as a small model's step, so it is done only if an entry has changed.
        entries = [*itertools.chain.from_iterable(map(dict.values, self._tables))]
        if len(entries) != len(self._entries) or not all(map(operator.is_, entries, self._entries)) or not entries:
            modules = [module for model in self._models for module in model.modules()]
            self._tables = [x for each in modules for x in (each._parameters, each._buffers, each._modules) if x]
            self._entries = [*itertools.chain.from_iterable(map(dict.values, self._tables))]
            self._tensors = [entry for entry in self._entries if isinstance(entry, Tensor)]
        weights = self._tensors
        versions = [weight._version for weight in weights]
        addresses = [*map(Tensor.data_ptr, weights)]
        moved, self._addresses = addresses != self._addresses, addresses
        if moved:
            self.synchronize()
            self.replays.clear()
            self._pool, self._weights = None, [weight.detach() for weight in weights]
        changed, self._versions = moved or versions != self._versions, versions
        return changed

    def synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.default_stream(self._device).synchronize()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
