import triton
import triton.language as tl


@triton.jit
def load_seed(SEED):
    """Kept apart from `apply_dropout`, since a load inside a pipelined loop is repeated through shared memory."""
    return 0 if SEED is None else tl.load(SEED)


@triton.jit
def apply_dropout(x, seed, rate, row, first_column):
    """x: [rows, block] in fp32, at `row`: [rows, 1] and the columns from `first_column`. A rate of None drops nothing.

    An element's fate depends only on the seed, its row and its column, so kernels with different tiles agree.
    One Philox call gives 16 bits to each of the eight neighbours that a thread holds, so blocks are multiples of 8.
    """
    if rate is not None:
        zero = tl.zeros((x.shape[0], x.shape[1] // 8), tl.uint32)
        group = zero + (first_column // 8 + tl.arange(0, x.shape[1] // 8)[None, :]).to(tl.uint32)
        low, high = zero + row.to(tl.uint32), zero + (row >> 32).to(tl.uint32)
        a, b, c, d = tl.philox(seed, group, low, high, zero, n_rounds=7)  # the fewest that pass BigCrush
        words = tl.join(tl.join(a, b), tl.join(c, d))
        draws = tl.reshape(tl.join(words & 0xFFFF, words >> 16), x.shape)
        share = tl.cast(rate, tl.float32)
        x *= tl.where(draws >= (share * 65536 + 0.5).to(tl.uint32), 1 / (1 - share), 0.0)
    return x
