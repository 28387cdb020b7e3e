import triton
import triton.language as tl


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
    QKV, POSITIONS, TABLE, QUERY_GAIN, KEY_GAIN, QK, KEYS, VALUES, SLOTS,
    row_stride, head_stride, size_stride, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    HEAD_TILE: tl.constexpr, KV_TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of one token's query heads and a tile of its key and value heads.

    QK: [tokens, HEADS + KV_HEADS, SIZE], or None where there is nothing to rotate.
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
    if QK is not None:
        head = tl.program_id(1).to(tl.int64) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
        in_q = (head < HEADS) & (lane < SIZE)
        q = load_rotated(QKV + head * head_stride, size_stride, lane, in_q, QUERY_GAIN, eps, cos, sin, SIZE, ROTATE)
        QK += token * (HEADS + KV_HEADS) * SIZE + lane
        tl.store(QK + head * SIZE, q, in_q)
        tl.store(QK + (HEADS + kv_head) * SIZE, k, in_kv)
