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
    """Tokens `start` to `end` of one request. `samples` says that they are its last, so a new token follows."""

    request: Request
    progress: Progress
    start: int
    end: int
    samples: bool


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
            self.pool.release(progress.pages)
            self._free_seats.append(progress.seat)

    def forget_prefixes(self) -> None:
        """Offer nothing for reuse that was computed so far, nor anything that running requests build on it."""
        self.pool.forget_prefixes()
        for progress in self.running.values():
            progress.published = self.limits.pages

    def schedule(self) -> list[Chunk]:
        """Running requests go on, oldest first. Waiting ones then join while tokens, seats and pages last."""
        chunks, budget = [], self.limits.step_tokens
        for request, progress in list(self.running.items()):
            if budget and request.length < request.limit and self._make_room(request):
                chunks.append(self._advance(request, progress, budget))
                budget -= chunks[-1].end - chunks[-1].start
        while budget and self.waiting and self._admit(request := next(iter(self.waiting))):
            chunks.append(self._advance(request, self.running[request], budget))
            budget -= chunks[-1].end - chunks[-1].start
        # Only now, so that no request reads a page in the very step that writes it.
        for chunk in chunks:
            self._publish(chunk.request, chunk.progress)
        return chunks

    def _advance(self, request: Request, progress: Progress, budget: int) -> Chunk:
        start, length = progress.computed, request.length
        progress.computed = end = min(length, start + budget)
        request.unread += end == length
        return Chunk(request, progress, start, end, samples=end == length)

    def _make_room(self, request: Request) -> bool:
        """Find a page for the next token, preempting the youngest requests. False if this one had to go too."""
        while (progress := self.running.get(request)) and len(progress.pages) * self.limits.page_size < request.length:
            if self.pool.free:
                progress.pages.append(self.pool.allocate())
            else:
                youngest = next(reversed(self.running))
                self.remove(youngest)
                self.add(youngest)
                self.waiting.move_to_end(youngest, last=False)
                self.preemptions += 1
        return progress is not None

    def _admit(self, request: Request) -> bool:
        if not self._free_seats or request.unread:  # a preempted request's last token may still be on the device
            return False
        page_size = self.limits.page_size
        reusable = (len(request.tokens) - 1) // page_size  # the last token is always computed, for its logits
        extend_page_keys(request.page_keys, request.tokens, reusable, page_size)
        shared = self.pool.find(request.page_keys[:reusable])
        needed = self.limits.pages_for(len(request.tokens))
        # A page is left for each running request, or the newcomer would soon be preempted and its prefill wasted.
        if needed - self.pool.count_held(shared) + len(self.running) > self.pool.free:
            return False
        self.pool.share(shared)
        pages = shared + [self.pool.allocate() for _ in range(needed - len(shared))]
        del self.waiting[request]
        self.running[request] = Progress(self._free_seats.pop(), pages, len(shared) * page_size, published=len(shared))
        self.reused_tokens += len(shared) * page_size
        return True

    def _publish(self, request: Request, progress: Progress) -> None:
        full = min(progress.computed, len(request.tokens)) // self.limits.page_size
        if full > progress.published:
            extend_page_keys(request.page_keys, request.tokens, full, self.limits.page_size)
            for index in range(progress.published, full):
                self.pool.publish(progress.pages[index], request.page_keys[index])
            progress.published = full
