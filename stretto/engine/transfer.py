"""Moves small inputs to the device in order, without waiting for the work that is queued there."""

import contextlib
from collections.abc import Iterator

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and len(host) else host.to(device)


@contextlib.contextmanager
def on_default_stream(device: torch.device) -> Iterator[None]:
    """An engine's work must run in order, whichever thread launches it and whatever stream that has made current."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.default_stream(device)):
        yield
