"""Decides what each step computes. It plans a step before the previous one's tokens are known.

So a request that stops is already part of the next step. That is safe: steps run in order on one stream, so the stale
row writes to its old page and seat before any new holder does, and a page is published only once its tokens are known.
"""

from collections import OrderedDict
from typing import NamedTuple

from stretto.engine.limits import Limits
from stretto.engine.pages import PagePool, extend_page_keys
from stretto.engine.requests import Progress, Request


class Chunk(NamedTuple):
    """Tokens `start` to `end` of one sequence. `samples` says that they are its last, so a new token follows."""

    request: Request
    progress: Progress
    start: int
    end: int
    samples: bool
    beam: int = 0


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, Progress] = {}  # oldest first
        self.preemptions = self.reused_tokens = 0
        self._free_seats = list(reversed(range(limits.batch_size)))

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if progress := self.running.pop(request, None):
            self.pool.release(progress.pages + progress.source_pages)
            self._free_seats += progress.seats

    def forget_prefixes(self) -> None:
        """Offer nothing for reuse that was computed so far, nor anything that running requests build on it."""
        self.pool.forget_prefixes()
        for progress in self.running.values():
            progress.published = self.limits.pages

    def preempt(self, request: Request) -> None:
        """It starts again, ahead of those that wait, from the tokens that the host has read."""
        self.remove(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)
        self.preemptions += 1

    def only_decodes(self) -> bool:
        """Whether the next step would hold nothing but one token each of requests that may speculate."""
        closed = not (self.waiting and self._free_seats)
        return closed and all(request.speculates and progress.decoding for request, progress in self.running.items())

    def has_room(self, run: int, context: int) -> bool:
        """Whether every running request could gain `run` tokens within the context, with none preempted."""
        ends = {progress: progress.length + progress.unsure + run for progress in self.running.values()}
        missing = sum(max(self.limits.pages_for(end - 1) - len(progress.pages), 0) for progress, end in ends.items())
        return max(ends.values()) <= context and missing <= self.pool.free

    def schedule(self, run: int = 1) -> list[Chunk]:
        """Running requests go on, oldest first. Waiting ones then join while tokens, seats and pages last.

        A request's beams, and its encoder's input, are never divided, so the last of them may overdraw the budget.
        With a `run` above 1, which `only_decodes` and `has_room` must allow, guesses follow each chunk's one token.
        Otherwise no guess may be in flight.
        """
        chunks: list[Chunk] = []
        budget = self.limits.step_tokens
        for request, progress in list(self.running.items()):
            if progress.length >= request.limit and progress.computed >= request.prompt_length:
                continue  # its last token is in flight
            if request.grammar and (progress.length > len(request.tokens) or not request.grammar.mask.done()):
                continue  # its mask depends on a token in flight. It sits out, so that no other request waits
            if budget > 0 and self._make_room(request, progress, run):
                progress.unsure += run - 1
                budget -= self._advance(request, progress, budget, chunks)
        while budget > 0 and self.waiting and self._admit(request := next(iter(self.waiting))):
            budget -= len(request.source) + self._advance(request, self.running[request], budget, chunks)
        # Only now, so that no request reads a page in the very step that writes it.
        for chunk in chunks:
            self._publish(chunk.request, chunk.progress)
        return chunks

    def _advance(self, request: Request, progress: Progress, budget: int, chunks: list[Chunk]) -> int:
        """Add the request's next chunk, or one for each of its beams, and return their tokens."""
        start, rows = progress.computed, 1
        end = min(progress.length, start + budget)
        if len(progress.seats) > 1:
            fork = request.prompt_length - 1  # the prompt's last token is the first that each beam computes for itself
            end, rows = (min(end, fork), 1) if start < fork else (end, len(progress.seats))
        samples = end == progress.length
        progress.computed, progress.length, progress.decoding = end, progress.length + samples, samples
        for beam in range(rows):
            chunks.append(Chunk(request, progress, start, end, samples, beam))
        return (end - start) * rows

    def _make_room(self, request: Request, progress: Progress, run: int) -> bool:
        """Find pages for the next tokens, preempting the youngest requests. False if this one had to go too."""
        needed = self.limits.pages_for(request.cached_tokens(progress.length + progress.unsure + run - 1))
        while request in self.running and len(progress.pages) < needed:
            if self.pool.free:
                progress.pages.append(self.pool.allocate())
            else:
                self.preempt(next(reversed(self.running)))
        return request in self.running

    def _admit(self, request: Request) -> bool:
        if len(self._free_seats) < request.rows:
            return False
        length, page_size = len(request.tokens), self.limits.page_size
        # The last token is always computed, for its logits. Keys that depend on a source are never shared.
        reusable = 0 if request.source or request.unscored else (length - 1) // page_size
        extend_page_keys(request.page_keys, request.tokens, reusable, page_size)
        shared = self.pool.find(request.page_keys[:reusable])
        needed, for_source = map(self.limits.pages_for, (request.cached_tokens(length), len(request.source)))
        # A page is left for each running request, or the newcomer would soon be preempted and its prefill wasted.
        if needed + for_source - self.pool.count_held(shared) + len(self.running) > self.pool.free:
            return False
        self.pool.share(shared)
        del self.waiting[request]
        self.running[request] = Progress(
            seats=[self._free_seats.pop() for _ in range(request.rows)],
            pages=shared + [self.pool.allocate() for _ in range(needed - len(shared))],
            source_pages=[self.pool.allocate() for _ in range(for_source)],
            length=length,
            computed=len(shared) * page_size,
            published=self.limits.pages if request.source else len(shared),
        )
        self.reused_tokens += len(shared) * page_size
        return True

    def _publish(self, request: Request, progress: Progress) -> None:
        # Beams each compute the last known token for themselves, and a guess that overflows would spoil it.
        known = len(request.tokens) - (len(progress.seats) > 1 or progress.unsure > 0)
        full = min(progress.computed, known) // self.limits.page_size
        if full > progress.published:
            extend_page_keys(request.page_keys, request.tokens, full, self.limits.page_size)
            for index in range(progress.published, full):
                self.pool.publish(progress.pages[index], request.page_keys[index])
            progress.published = full
