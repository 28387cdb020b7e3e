# mypy: ignore-errors
"""8-bit weights to the type that they are multiplied in. Every value is exact in each of those types.

The instruction that turns an integer into a float runs at an eighth of the rate of a multiply-add, which is too slow to
keep up with memory. So each byte is put into the mantissa of a constant, which is then taken away.
"""

import triton
import triton.language as tl

from stretto.kernels.primitives import INTERPRETED

# 0x4B0000uu is 2^23 + u, where u is the value + 128.
INT8_TO_FP32 = tl.constexpr("""{
    .reg .b32 u, a, b, c, d;
    xor.b32 u, $4, 0x80808080;
    prmt.b32 a, u, 0x4B000000, 0x7440;
    prmt.b32 b, u, 0x4B000000, 0x7441;
    prmt.b32 c, u, 0x4B000000, 0x7442;
    prmt.b32 d, u, 0x4B000000, 0x7443;
    sub.f32 $0, a, 0f4B000080;
    sub.f32 $1, b, 0f4B000080;
    sub.f32 $2, c, 0f4B000080;
    sub.f32 $3, d, 0f4B000080;
}""")

# Tensor cores take their weights in pairs, so the rest widen two bytes. 0x64uu is 2^10 + u.
# They spread the bytes with zeros: given a second constant, ptxas spends an instruction on reloading it for each prmt.
INT8_TO_FP16 = tl.constexpr("""{
    .reg .b32 t, offset;
    cvt.u32.u16 t, $1;
    mov.b32 offset, 0x64806480;
    prmt.b32 t, t, 0, 0x4140;
    xor.b32 t, t, offset;
    sub.f16x2 $0, t, offset;
}""")

# bf16 has room for seven bits. 0x43 over those is 128 + them, and over the sign bit alone it is 128 or 256.
# lop3's table 0xEA is (a & b) | c.
INT8_TO_BF16 = tl.constexpr("""{
    .reg .b32 t, low, sign, minus_one;
    cvt.u32.u16 t, $1;
    prmt.b32 t, t, 0, 0x4140;
    lop3.b32 low, t, 0x007F007F, 0x43004300, 0xEA;
    lop3.b32 sign, t, 0x00800080, 0x43004300, 0xEA;
    mov.b32 minus_one, 0xBF80BF80;
    fma.rn.bf16x2 $0, sign, minus_one, low;
}""")

# Its sign, exponent and mantissa, moved to their places in bf16, are the value / 2^120.
FP8_TO_BF16 = tl.constexpr("""{
    .reg .b32 t, factor, zero;
    cvt.u32.u16 t, $1;
    prmt.b32 t, t, 0, 0x9180;
    shl.b32 t, t, 4;
    and.b32 t, t, 0x87F087F0;
    mov.b32 factor, 0x7B807B80;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, t, factor, zero;
}""")


@triton.jit
def widen(w, dtype: tl.constexpr):
    if not INTERPRETED:
        if w.dtype == tl.int8 and dtype == tl.float32:
            w = tl.inline_asm_elementwise(INT8_TO_FP32, "=f,=f,=f,=f,r", [w], tl.float32, True, 4)
        elif w.dtype == tl.int8 and dtype == tl.float16:
            w = tl.inline_asm_elementwise(INT8_TO_FP16, "=r,h", [w], tl.float16, True, 2)
        elif w.dtype == tl.int8:
            w = tl.inline_asm_elementwise(INT8_TO_BF16, "=r,h", [w], tl.bfloat16, True, 2)
        elif w.dtype == tl.float8e4nv and dtype == tl.bfloat16:
            w = tl.inline_asm_elementwise(FP8_TO_BF16, "=r,h", [w], tl.bfloat16, True, 2)
    return w.to(dtype)
