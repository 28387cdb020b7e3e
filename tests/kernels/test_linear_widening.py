"""Triton's interpreter runs no inline PTX, so these tests evaluate it, by the PTX manual's definitions."""

import re

import pytest
import torch

from stretto.kernels.linear import widening

FLOATS = {"f32": torch.float32, "f16x2": torch.float16, "bf16x2": torch.bfloat16}


def unpack(words, dtype):
    """Registers are int64 tensors of 32-bit words, with an element for each thread."""
    return words.int()[:, None].contiguous().view(dtype)


def pack(values):
    return values.contiguous().view(torch.int32)[:, 0].long() & 0xFFFFFFFF


def permute(a, b, selectors):
    result = 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (a | b << 32) >> 8 * (selector & 7) & 0xFF
        result |= torch.where(selector & 8 > 0, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def look_up_bits(a, b, c, table):
    return sum((table >> (4 * (a >> bit & 1) + 2 * (b >> bit & 1) + (c >> bit & 1)) & 1) << bit for bit in range(32))


OPERATIONS = {
    "mov": lambda a: a,
    "cvt": lambda a: a & 0xFFFF,
    "and": lambda a, b: a & b,
    "xor": lambda a, b: a ^ b,
    "shl": lambda a, b: a << b & 0xFFFFFFFF,
    "prmt": permute,
    "lop3": look_up_bits,
    "sub": lambda a, b: a - b,
    "fma": lambda a, b, c: a * b + c,
}


def evaluate(ptx, words):
    """The outputs for one input, which is the last operand."""
    *outputs, source = sorted(set(re.findall(r"\$\d", ptx)))
    registers = {source: words}
    for instruction, operands in re.findall(r"^\s+(\w\S+) (.*);", ptx, re.MULTILINE):
        (name, *_, kind), (target, *sources) = instruction.split("."), operands.split(", ")
        values = [
            registers[x] if x in registers else torch.full_like(words, int(x.replace("0f", "0x"), 0)) for x in sources
        ]
        if dtype := FLOATS.get(kind):
            registers[target] = pack(OPERATIONS[name](*(unpack(x, dtype).double() for x in values)).to(dtype))
        else:
            registers[target] = OPERATIONS[name](*values)
    return [registers[name] for name in outputs]


@pytest.mark.parametrize(
    ("ptx", "storage", "dtype", "count"),
    [
        ("INT8_TO_FP32", torch.int8, torch.float32, 4),
        ("INT8_TO_FP16", torch.int8, torch.float16, 2),
        ("INT8_TO_BF16", torch.int8, torch.bfloat16, 2),
        ("FP8_TO_BF16", torch.float8_e4m3fn, torch.bfloat16, 2),
    ],
)
def test_the_inline_ptx_widens_every_pair_of_bytes_exactly(ptx, storage, dtype, count):
    pairs = torch.arange(1 << 16)
    words = pairs | pairs.flip(0) << 16
    widened = torch.cat([unpack(x, dtype) for x in evaluate(getattr(widening, ptx).value, words)], 1)
    expected = unpack(words, storage)[:, :count].to(dtype)
    numbers = ~expected.isnan()  # a row that has a NaN has one in its scale too
    assert torch.equal(widened[numbers], expected[numbers])
