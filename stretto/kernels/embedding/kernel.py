import triton
import triton.language as tl


@triton.jit
def look_up(TABLE, index, entries, row_stride, column_stride, column, live):
    """An index outside the table gives NaN, and reads nothing."""
    at = TABLE + index.to(tl.int64) * row_stride + column * column_stride
    return tl.load(at, live & (index >= 0) & (index < entries), float("nan"))


@triton.jit(do_not_specialize=["TOKENS", "POSITIONS"])
def embedding_kernel(
    TOKENS, TOKEN_TABLE, POSITIONS, POSITION_TABLE, Y,
    vocabulary, token_row_stride, token_column_stride, context, position_row_stride, position_column_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    y = look_up(TOKEN_TABLE, tl.load(TOKENS + row), vocabulary, token_row_stride, token_column_stride, column, live)
    if POSITION_TABLE is not None:
        position = tl.load(POSITIONS + row)
        y += look_up(POSITION_TABLE, position, context, position_row_stride, position_column_stride, column, live)
    tl.store(Y + row * WIDTH + column, y, live)
