# mypy: ignore-errors
"""Device code: how the programs of a lane, which share sequences and split the hidden units, meet once a tick.

In tick k a program waits until its lane's counter is k * PARTS, reads half `(k + 1) % 2` of the lane's exchange, writes
its own piece of half `k % 2`, and adds one to the counter.

- No program adds for tick k before all have added for tick k - 1. So a count of k * PARTS means just that.
- A program adds after its reads as well as its writes. So no one still reads the half that tick k overwrites.
- One thread adds and one thread polls. Writes reach another program's reads by a chain of block barrier, release,
  acquire and block barrier, which PTX's causality order makes transitive. The adds are one release sequence.
- Reads of the exchange bypass L1.
"""

import triton
import triton.language as tl

from stretto.kernels.primitives import INTERPRETED

COUNTER_SPACING = tl.constexpr(32)  # each lane's counter has a cache line to itself
PATIENCE = tl.constexpr(1 << 25)  # polls, each a trip to L2: some seconds. Unlike a clock, it stops while preempted


@triton.jit
def arrive(COUNTERS, lane):
    tl.debug_barrier()
    tl.atomic_add(COUNTERS + lane * COUNTER_SPACING, 1, sem="release", scope="gpu")


@triton.jit
def wait(COUNTERS, lane, arrivals):
    """Return only once the counter has reached `arrivals`. A wait that times out kills the launch."""
    COUNTER = COUNTERS + lane * COUNTER_SPACING
    polls = 0
    while tl.atomic_add(COUNTER, 0, sem="acquire", scope="gpu") - arrivals < 0:  # right even if the counter wraps
        polls += 1
        if INTERPRETED:
            assert polls < PATIENCE, "a program waited for one that never came"
        elif polls == PATIENCE:
            tl.inline_asm_elementwise("trap; // $0", "=r", [], tl.int32, False, 1)
    tl.debug_barrier()
