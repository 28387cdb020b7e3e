"""Rotary position embeddings: their frequencies, and the ways that checkpoints stretch them to longer contexts."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stretto.errors import CheckpointError
from stretto.models.config import Config


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair of lanes
    magnitude: float  # multiplies queries and keys
    context: int

    def table(self, device: torch.device) -> Tensor:
        """fp32 [context, head size]: cosines, then sines. Angles are fp32 products, as they were in training."""
        positions = torch.arange(self.context, dtype=torch.float32, device=device)
        angles = positions[:, None] * torch.tensor(self.frequencies, dtype=torch.float32, device=device)
        table = angles.new_empty(self.context, 2, len(self.frequencies))
        torch.cos(angles, out=table[:, 0])
        torch.sin(angles, out=table[:, 1])
        return table.flatten(1).mul_(self.magnitude)


def read_rope(config: Config, head_size: int, context: int) -> Rope:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    rope = config.section("rope_scaling" if config.section("rope_scaling").values else "rope_parameters")
    for place in (config, rope):
        place.require("partial_rotary_factor", 1.0)
    config.require("rope_interleaved", False)
    if head_size % 2:
        raise CheckpointError(f"Rotary embeddings need an even head size, but config.json gives {head_size}")
    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu") / head_size)
    original_context = rope.size("original_max_position_embeddings", context)
    magnitude = 1.0
    match rope.text("rope_type", rope.text("type", "default")):
        case "default" | "dynamic":  # dynamic scaling starts only past max_position_embeddings, which is our limit
            pass
        case "linear":
            frequencies = frequencies / rope.number("factor")
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = original_context * frequencies / (2 * math.pi)
            frequencies = _slow_down(frequencies, rope.number("factor"), (high - turns) / (high - low))
        case "yarn":
            factor = rope.number("factor", context / original_context)
            frequencies = _slow_down(frequencies, factor, _yarn_ramp(rope, head_size, theta, original_context))
            magnitude = rope.number("attention_factor", _yarn_magnitude(rope, factor))
            context = max(context, int(factor * original_context))
        case unknown:
            known = "default, linear, dynamic, llama3 and yarn"
            raise CheckpointError(f"config.json asks for the rope type {unknown!r}. Stretto implements {known}")
    return Rope(tuple(frequencies.tolist()), magnitude, context)


def _slow_down(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """Divide by `factor` where `share` is 1 or more, leave alone where it is 0 or less, and blend in between."""
    return frequencies.lerp(frequencies / factor, share.clamp(0, 1))


def _yarn_ramp(rope: Config, head_size: int, theta: float, original_context: int) -> Tensor:
    """Rises from the pair that turns `beta_fast` times in the original context to the `beta_slow` one."""
    first, last = (
        head_size / 2 * math.log(original_context / (2 * math.pi * turns), theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return (torch.arange(head_size // 2, dtype=torch.float32, device="cpu") - first) / ((last - first) or 0.001)


def _yarn_magnitude(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
