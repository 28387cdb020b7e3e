import torch
from torch import Tensor


def check_dropout(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {rate}")


def draw_seed(rate: float, device: torch.device) -> Tensor | None:
    """A seed from torch's generator, or None where nothing is dropped.

    It is drawn on the device and stays there. A CUDA graph then draws a new one at each replay, checkpointing
    draws the same one again, and torch.compile sees an ordinary random op.
    """
    return torch.randint(2**62, (1,), device=device) if rate else None
