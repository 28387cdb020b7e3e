"""A decoder's linear calls, each as a chain over enough copies of its weights that no cache holds them."""

from typing import Any, NamedTuple

import torch

from bench.decoders import SHAPES
from bench.harness import DEVICE
from stretto.kernels.linear import Quantized, linear, quantize
from stretto.kernels.norm import Norm
from stretto.models.parameters import STORAGE

CHAIN_BYTES = 256 << 20
KINDS = ["int8", "fp8"] if DEVICE.type == "cpu" or torch.cuda.get_device_capability() >= (8, 9) else ["int8"]


class Projection(NamedTuple):
    inputs: int
    outputs: int
    normalized: bool  # the others add a residual
    gated: bool = False
    float_output: bool = False

    def operands(self, rows: int, kind: str | None, dtype: torch.dtype, chain_bytes: int = CHAIN_BYTES) -> list[Any]:
        """x, the norm's gain or the residual, the scales of 8-bit weights, and the copies of the weights."""
        lines = self.outputs * (2 if self.gated else 1)
        shapes = (rows, self.inputs), (self.inputs,) if self.normalized else (rows, self.outputs), (lines, self.inputs)
        x, fused, weight = (torch.randn(shape, device=DEVICE, dtype=dtype) for shape in shapes)
        weight, scales = weight.mul_(self.inputs**-0.5), None
        if kind:
            weight, scales, _ = quantize(weight, STORAGE[kind])
        return [x, fused, scales, [weight.clone() for _ in range(-(-chain_bytes // weight.nbytes))]]

    def chain(self, x: Any, fused: Any, scales: Any, weights: list[Any]) -> torch.Tensor:
        """Overlapped, as in the engine's graphs. Gives the last result."""
        options = dict(norm=Norm(fused, None, 1e-5, False)) if self.normalized else dict(residual=fused)
        options.update(activation="silu" if self.gated else None, gated=self.gated, float_output=self.float_output)
        for weight in weights:
            y = linear(x, weight if scales is None else Quantized(weight, scales, x.dtype), **options, overlap=True)
        return y


def projections(shape: str) -> dict[str, Projection]:
    config = SHAPES[shape]
    width, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    size = config.get("head_dim", width // heads)
    return {
        "qkv": Projection(width, (heads + 2 * config["num_key_value_heads"]) * size, True),
        "out": Projection(heads * size, width, False),
        "up": Projection(width, mlp, True, gated=True),
        "down": Projection(mlp, width, False),
        "head": Projection(width, config["vocab_size"], True, float_output=True),
    }
