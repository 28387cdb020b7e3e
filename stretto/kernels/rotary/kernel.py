import triton
import triton.language as tl

from stretto.kernels.norm.kernel import standardize, standardize_backward
from stretto.kernels.primitives import load_tile


@triton.jit
def load_angles(TABLE, position, lane, SIZE: tl.constexpr):
    """Each lane's cosine, and the signed sine by which its partner lane is multiplied."""
    cos, sin = 1.0, 0.0
    if TABLE is not None:
        at = TABLE + position.to(tl.int64) * SIZE + lane % (SIZE // 2)
        cos, sin = tl.load(at), tl.load(at + SIZE // 2) * tl.where(lane < SIZE // 2, -1.0, 1.0)
    return cos, sin


@triton.jit
def load_rotated(HEAD, size_stride, lane, live, GAIN, eps, cos, sin, SIZE: tl.constexpr, ROTATE: tl.constexpr):
    """Load the heads that start at HEAD: [heads, 1], normalised and rotated, in their own dtype."""
    x = tl.load(HEAD + lane * size_stride, live, 0.0).to(tl.float32)
    y = x if GAIN is None else x * tl.load(GAIN + lane, lane < SIZE, 0.0)
    if ROTATE:
        other = (lane + SIZE // 2) % SIZE
        partner = tl.load(HEAD + other * size_stride, live, 0.0).to(tl.float32)
        y = y * cos + (partner if GAIN is None else partner * tl.load(GAIN + other)) * sin
    if GAIN is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    return y.to(HEAD.dtype.element_ty)


@triton.jit(do_not_specialize=["POSITIONS", "SLOTS"])
def rotary_kernel(
    QKV, POSITIONS, TABLE, QUERY_GAIN, KEY_GAIN, Q, K, KEYS, VALUES, SLOTS,
    row_stride, head_stride, size_stride, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    HEAD_TILE: tl.constexpr, KV_TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of one token's query heads and a tile of its key and value heads.

    Q: [tokens, HEADS, SIZE] and K: [tokens, KV_HEADS, SIZE], or None where there is nothing to rotate.
    """
    token = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    ROTATE: tl.constexpr = TABLE is not None
    cos, sin = load_angles(TABLE, tl.load(POSITIONS + token), lane, SIZE)
    QKV += token * row_stride

    kv_head = tl.program_id(1).to(tl.int64) * KV_TILE + tl.arange(0, KV_TILE)[:, None]
    in_kv = (kv_head < KV_HEADS) & (lane < SIZE)
    k_at = QKV + (HEADS + kv_head) * head_stride
    k = load_rotated(k_at, size_stride, lane, in_kv, KEY_GAIN, eps, cos, sin, SIZE, ROTATE)
    if KEYS is not None:
        slot = tl.load(SLOTS + token).to(tl.int64)
        cached = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * SIZE + lane
        v = tl.load(QKV + (HEADS + KV_HEADS + kv_head) * head_stride + lane * size_stride, in_kv, 0.0)
        if slot >= 0:
            tl.store(KEYS + cached, k, in_kv)
            tl.store(VALUES + cached, v, in_kv)
    if Q is not None:
        head = tl.program_id(1).to(tl.int64) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
        in_q = (head < HEADS) & (lane < SIZE)
        q = load_rotated(QKV + head * head_stride, size_stride, lane, in_q, QUERY_GAIN, eps, cos, sin, SIZE, ROTATE)
        tl.store(Q + (token * HEADS + head) * SIZE + lane, q, in_q)
        tl.store(K + (token * KV_HEADS + kv_head) * SIZE + lane, k, in_kv)


@triton.jit
def _unrotate(
    X, head_stride, size_stride, DY, dy_head_stride, dy_size_stride, GAIN, eps, DX, head, lane, live, cos, sin,
    SIZE: tl.constexpr, ROTATE: tl.constexpr,
):  # fmt: skip
    """Store the gradient of one token's heads: [heads, 1], and return their terms of the gain's gradient."""
    dx = load_tile(DY, dy_head_stride, dy_size_stride, head, lane, live)
    if ROTATE:
        dx = dx * cos - load_tile(DY, dy_head_stride, dy_size_stride, head, (lane + SIZE // 2) % SIZE, live) * sin
    dgain = 0.0
    if GAIN is not None:
        unit, scale = standardize(load_tile(X, head_stride, size_stride, head, lane, live), live, eps, SIZE, False)
        dgain = tl.where(live, dx * unit, 0.0)
        dx = standardize_backward(dx * tl.load(GAIN + lane, lane < SIZE, 0.0), unit, scale, SIZE, False)
    tl.store(DX + head * SIZE + lane, dx, live)
    return dgain


@triton.jit(do_not_specialize=["POSITIONS", "tokens"])
def rotary_backward_kernel(
    DQ, DK, DV, QKV, POSITIONS, TABLE, QUERY_GAIN, KEY_GAIN, DQKV, SUMS, tokens,
    dq_row_stride, dq_head_stride, dq_size_stride, dk_row_stride, dk_head_stride, dk_size_stride,
    dv_row_stride, dv_head_stride, dv_size_stride, row_stride, head_stride, size_stride, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr, KV_TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Programs take turns at the tokens, with forward's tiles of heads, and join three gradients into DQKV.

    QKV is read only with gains. Each program then writes its share of their gradients to SUMS: [programs, 2, SIZE].
    """
    ROTATE: tl.constexpr = TABLE is not None
    lane = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    kv_head = tl.program_id(1).to(tl.int64) * KV_TILE + tl.arange(0, KV_TILE)[:, None]
    in_q, in_kv = (head < HEADS) & (lane < SIZE), (kv_head < KV_HEADS) & (lane < SIZE)
    dquery_gain = tl.zeros((HEAD_TILE, BLOCK), tl.float32)
    dkey_gain = tl.zeros((KV_TILE, BLOCK), tl.float32)
    for index in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        cos, sin = load_angles(TABLE, tl.load(POSITIONS + token), lane, SIZE)
        dv = load_tile(DV + token * dv_row_stride, dv_head_stride, dv_size_stride, kv_head, lane, in_kv)
        X, DX = QKV + token * row_stride, DQKV + token * (HEADS + 2 * KV_HEADS) * SIZE
        dquery_gain += _unrotate(
            X, head_stride, size_stride, DQ + token * dq_row_stride, dq_head_stride, dq_size_stride,
            QUERY_GAIN, eps, DX, head, lane, in_q, cos, sin, SIZE, ROTATE,
        )  # fmt: skip
        dkey_gain += _unrotate(
            X + tl.cast(head_stride, tl.int64) * HEADS, head_stride, size_stride,
            DK + token * dk_row_stride, dk_head_stride, dk_size_stride,
            KEY_GAIN, eps, DX + HEADS * SIZE, kv_head, lane, in_kv, cos, sin, SIZE, ROTATE,
        )  # fmt: skip
        tl.store(DX + (HEADS + KV_HEADS + kv_head) * SIZE + lane, dv, in_kv)

    if QUERY_GAIN is not None:
        SUMS += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 2 * SIZE + lane
        tl.store(SUMS, tl.sum(dquery_gain, 0, keep_dims=True), lane < SIZE)
        tl.store(SUMS + SIZE, tl.sum(dkey_gain, 0, keep_dims=True), lane < SIZE)
