import triton
import triton.language as tl


@triton.jit
def look_up(TABLE, INDICES, row, entries, row_stride, column_stride, column, live):
    """A row's entry of a table, or with no INDICES the first. An index outside the table gives NaN, unread."""
    if INDICES is not None:
        index = tl.load(INDICES + row).to(tl.int64)
        TABLE += index * row_stride
        live = live & (index >= 0) & (index < entries)
    return tl.where(live, tl.load(TABLE + column * column_stride, live, 0.0).to(tl.float32), float("nan"))


@triton.jit(do_not_specialize=["TOKENS", "POSITIONS", "TYPES"])
def embedding_kernel(
    TOKENS, TOKEN_TABLE, vocabulary, token_row_stride, token_column_stride,
    POSITIONS, POSITION_TABLE, context, position_row_stride, position_column_stride,
    TYPES, TYPE_TABLE, types, type_row_stride, type_column_stride,
    TOKEN_SCALES, Y, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = column < WIDTH
    y = look_up(TOKEN_TABLE, TOKENS, row, vocabulary, token_row_stride, token_column_stride, column, live)
    if TOKEN_SCALES is not None:
        y *= look_up(TOKEN_SCALES, TOKENS, row, vocabulary, 1, 0, 0, True)
    y *= scale
    if TYPE_TABLE is not None:
        y += look_up(TYPE_TABLE, TYPES, row, types, type_row_stride, type_column_stride, column, live)
    if POSITION_TABLE is not None:
        y += look_up(POSITION_TABLE, POSITIONS, row, context, position_row_stride, position_column_stride, column, live)
    tl.store(Y + row * WIDTH + column, y, live)
