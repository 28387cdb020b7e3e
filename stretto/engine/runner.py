"""Runs scheduled steps on the device, without waiting for them."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stretto.engine import inputs
from stretto.engine.graphs import Graphs, row_buckets
from stretto.engine.inputs import Shape
from stretto.engine.limits import Limits
from stretto.engine.requests import Request
from stretto.engine.sampler import Sampler
from stretto.engine.scheduler import Chunk
from stretto.kernels import backend
from stretto.kernels.attention import Extents
from stretto.kernels.attention.op import head_limit
from stretto.kernels.linear.op import MAX_ROWS
from stretto.kernels.sampling import RESULT_WORDS, sample
from stretto.models.batch import Batch, Paging
from stretto.models.cache import allocate_cache
from stretto.models.transformer import Transformer


class Mailbox:
    """Pinned host memory for one step's inputs and results."""

    def __init__(self, words: int, rows: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self.inputs = torch.empty(words, dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        self.results = torch.empty(rows, RESULT_WORDS, dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        self.input_words, self.result_words = self.inputs.numpy(), self.results.numpy()
        self.arrived = torch.cuda.Event() if on_gpu else None

    def wait(self) -> None:
        if self.arrived is not None:
            self.arrived.synchronize()


class Step(NamedTuple):
    """A launched step. It must be read before two more are launched."""

    sampled: list[Request | None]  # whom each row of results belongs to
    mailbox: Mailbox

    def results(self) -> NDArray[np.int32]:
        self.mailbox.wait()
        return self.mailbox.result_words[: len(self.sampled)]


class Runner:
    def __init__(self, model: Transformer, limits: Limits, eos_tokens: Collection[int], use_graphs: bool) -> None:
        self.model, self.limits, self.device = model, limits, model.device
        words, seats = inputs.buffer_size(limits), limits.batch_size
        with self._on_stream():
            self.cache = allocate_cache(model.spec, limits.pages, limits.page_size, self.device, model.dtype)
            self._buffer = torch.zeros(seats + words, dtype=torch.int32, device=self.device)
            self._sampler = Sampler(self._buffer[:seats], model.spec.vocabulary, eos_tokens)
        self._words = self._buffer[seats:]
        self._mailboxes = itertools.cycle([Mailbox(words, seats, self.device) for _ in range(2)])
        # The references read lengths on the host, so only steps made of our kernels can be captured.
        self._on_kernels = backend.path_for(self.device, model.dtype) is backend.Path.TRITON
        capturable = self.device.type == "cuda" and self._on_kernels and not head_limit(model.spec.head_size)
        self.graphs = Graphs(limits, self.device) if use_graphs and capturable else None
        self._weights: list[Tensor] = []  # held, so that a graph never outlives the memory that it reads
        self._versions: list[int] = []
        self.notice_new_weights()

    def launch(self, chunks: Sequence[Chunk]) -> Step:
        chunks = sorted(chunks, key=lambda chunk: chunk.end - chunk.start > 1)
        shape, mailbox = self._shape(chunks), next(self._mailboxes)
        every_row_samples = shape.samples == shape.sequences
        sampled = [chunk.request if chunk.samples else None for chunk in chunks if chunk.samples or every_row_samples]
        with self._on_stream():
            replay = self._replay_of(shape) if self.graphs and shape.decoding == shape.sequences else None
            words = inputs.pack(chunks, shape, self._sampler, self.limits)
            mailbox.input_words[: len(words)] = words
            self._words[: len(words)].copy_(mailbox.inputs[: len(words)], non_blocking=True)
            results = replay() if replay else self._forward(shape, overlap=False)
            mailbox.results[: shape.samples].copy_(results, non_blocking=True)
            if mailbox.arrived is not None:
                mailbox.arrived.record()
        return Step(sampled, mailbox)

    def warm_up(self) -> None:
        """Run filler through each kind of step. The references compile nothing, so they need none."""
        if not self._on_kernels:
            return
        limits, few = self.limits, range(1, MAX_ROWS + 2)  # past these, the row count picks only the attention plan
        with self._on_stream():
            for tokens in few[1 : limits.step_tokens]:
                self._run_filler(Shape(tokens, 1, 0, 1, tokens, tokens), overlap=False)
            for rows in {*few[: limits.batch_size], *row_buckets(limits)}:
                self._run_filler(Shape(rows, rows, rows, rows, 1, limits.context), overlap=False)
            for shape in self.graphs.buckets() if self.graphs else ():
                self._replay_of(shape)

    def notice_new_weights(self) -> bool:
        """Whether the weights have changed since the last call. If they have moved, the graphs are dropped."""
        weights = [*self.model.parameters(), *self.model.buffers()]
        versions = [weight._version for weight in weights]
        moved = [weight.data_ptr() for weight in weights] != [weight.data_ptr() for weight in self._weights]
        if moved:
            self.synchronize()
            if self.graphs is not None:
                self.graphs.clear()
            self._weights = [weight.detach() for weight in weights]
        changed, self._versions = moved or versions != self._versions, versions
        return changed

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.default_stream(self.device).synchronize()

    def close(self) -> None:
        """Let go of the device memory even if something, such as a traceback, still refers to this runner."""
        self.synchronize()
        del self.graphs, self.cache, self._sampler, self._weights, self.model

    def _shape(self, chunks: Sequence[Chunk]) -> Shape:
        counts, context = [chunk.end - chunk.start for chunk in chunks], max(chunk.end for chunk in chunks)
        if self.graphs is not None and counts[-1] == 1:
            return self.graphs.bucket(len(chunks), context)
        return Shape(
            sum(counts), len(chunks), counts.count(1), sum(chunk.samples for chunk in chunks), max(counts), context
        )

    def _replay_of(self, shape: Shape) -> Callable[[], Tensor]:
        assert self.graphs is not None
        if shape not in self.graphs.replays:
            self._run_filler(shape, overlap=True)  # compiles what the capture will launch
            self.graphs.capture(shape, lambda: self._forward(shape, overlap=True))
        return self.graphs.replays[shape]

    def _run_filler(self, shape: Shape, overlap: bool) -> None:
        filler = inputs.pack([], shape, self._sampler, self.limits)
        self._words[: len(filler)].copy_(torch.tensor(filler, dtype=torch.int32, device="cpu"))
        self._forward(shape, overlap)

    @torch.inference_mode()
    def _forward(self, shape: Shape, overlap: bool) -> Tensor:
        """The model's own forward, and sampling, on whatever the device buffer holds."""
        fields = inputs.view(self._words, shape)
        keys = Extents(fields.page_starts, fields.key_lengths, fields.pages)
        paging = Paging(keys, fields.slots, shape.longest_context, shape.decoding)
        queries = Extents(fields.query_starts, fields.query_lengths)
        batch = Batch(fields.positions, queries, shape.longest_chunk, paging, overlap=overlap)
        with torch.autocast(self.device.type, enabled=False):  # the caller's thread may have it on
            x = self.model.last_state(self._buffer.index_select(0, fields.token_sources), batch, self.cache)
            if shape.samples == 0:
                return self._buffer.new_empty(0, RESULT_WORDS)
            if shape.samples < shape.tokens:
                x = x.index_select(0, fields.sample_rows)
            return sample(self.model.logits(x, overlap), fields.settings, self._sampler.state, overlap=overlap)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Steps must run in order, whichever thread launches them and whatever stream it has made current."""
        if self.device.type != "cuda":
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(torch.cuda.default_stream(self.device)):
            yield
