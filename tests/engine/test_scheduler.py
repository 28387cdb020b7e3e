"""The scheduler against a pretend device that remembers which tokens each cache slot was computed from."""

from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.engine.limits import Limits
from stretto.engine.options import Options
from stretto.engine.requests import Output, Request
from stretto.engine.scheduler import Scheduler

CONTEXT, PAGE, EOS = 16, 2, 2


def next_token(history):
    return (sum(history) + len(history)) % 7 // 3


def run_chunk(chunk, cache, seats):
    request, progress, (seat,) = chunk.request, chunk.progress, chunk.progress.seats
    for page in progress.source_pages:
        if chunk.start == 0:
            cache[page, 0] = request.source
        assert cache[page, 0] == request.source
    tokens = [*request.tokens, seats.get(seat)][: chunk.end]
    for position in range(chunk.end):
        slot, computed_from = (
            (progress.pages[position // PAGE], position % PAGE),
            (request.source, tokens[: position + 1]),
        )
        if position >= chunk.start:
            cache[slot] = computed_from
        assert cache[slot] == computed_from
    if chunk.samples:
        seats[seat] = next_token(tokens)
        return [(chunk, seats[seat])]
    return []


BITS = st.integers(0, 1)
JOBS = st.tuples(
    st.lists(BITS, min_size=1, max_size=10), st.lists(BITS, max_size=3), st.booleans(), st.none() | st.integers(0, 30)
)
LIMITS = st.builds(Limits, st.just(CONTEXT), st.integers(1, 5), st.integers(1, 12), st.integers(10, 16), st.just(PAGE))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(jobs=st.lists(JOBS, max_size=8), limits=LIMITS, lag=BITS)
def test_every_request_reads_its_own_keys_and_ends(jobs, limits, lag):
    scheduler, launched, cache, seats = Scheduler(limits), deque(), {}, {}
    requests = [
        Request(list(prompt), CONTEXT, Options(), [Output()], source, eos_tokens={EOS} if stops else ())
        for prompt, source, stops, _ in jobs
    ]
    for request in requests:
        scheduler.add(request)
    for step in range(1000):
        for request, (*_, cancel_at) in zip(requests, jobs, strict=True):
            if step == cancel_at and not request.done:
                request.finish("cancelled")
                scheduler.remove(request)
        chunks = scheduler.schedule()
        assert sum(chunk.end - chunk.start for chunk in chunks) <= limits.step_tokens
        assert len({chunk.progress.seats[0] for chunk in chunks}) == len(chunks) <= limits.batch_size
        held = Counter(
            page for progress in scheduler.running.values() for page in progress.pages + progress.source_pages
        )
        assert len(held) + scheduler.pool.free == limits.pages
        if chunks:
            launched.append([sample for chunk in reversed(chunks) for sample in run_chunk(chunk, cache, seats)])
        for (request, progress, *_), token in launched.popleft() if len(launched) > (lag if chunks else 0) else ():
            if scheduler.running.get(request) is progress:
                assert token == next_token(request.tokens)
                request.accept(token)
                if request.done:
                    scheduler.remove(request)
        if all(request.done for request in requests):
            break
    assert all(request.done for request in requests)
    assert scheduler.pool.free == limits.pages
