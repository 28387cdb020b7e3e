"""Decides whether a call runs on our kernels or on its reference, and tells users which."""

import contextlib
import contextvars
import importlib.util
import os
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

from stretto.kernels.autograd import needs_gradient

HAS_TRITON = importlib.util.find_spec("triton") is not None
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_DISPATCH = Tensor.__torch_dispatch__


class Path(StrEnum):
    """Every way that a call can run. All but the first hand it over to torch, and say why.

    "torch" marks work that is torch's by design. "reference" marks a call that a kernel should take and cannot,
    which is an error under STRETTO_BACKEND=triton.
    """

    TRITON = "triton"
    CUBLAS = "torch: products of many rows, and those that need a gradient, are left to cuBLAS"
    LOOKUP = "torch: embeddings that need a gradient use its sorted, repeatable backward pass"
    SMALL = "torch: a small eager call of a drop-in norm would not pay for a launch from Python"
    FORCED = "reference: STRETTO_BACKEND=reference"
    NO_TRITON = "reference: Triton is not installed"
    DEVICE = "reference: the kernels need a CUDA device (or TRITON_INTERPRET=1)"
    OLD_GPU = "reference: the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    DTYPE = "reference: the kernels take float32, float16 and bfloat16"
    GRADIENT = "reference: the kernel has no backward pass, and a gradient is required"
    WIDE_HEAD = "reference: the attention kernels take head sizes up to 256"
    SUBCLASS = "reference: the kernels cannot read a tensor subclass such as DTensor"
    TRANSFORM = "reference: the kernels have no rules for forward-mode derivatives or torch.func"


class Call(NamedTuple):
    op: str
    path: Path


_recording: contextvars.ContextVar[list[Call] | None] = contextvars.ContextVar("recording", default=None)


@contextlib.contextmanager
def record_paths() -> Iterator[list[Call]]:
    """Collect the path of every op that this thread calls inside the block."""
    calls: list[Call] = []
    token = _recording.set(calls)
    try:
        yield calls
    finally:
        _recording.reset(token)


def path_for(device: torch.device, dtype: torch.dtype) -> Path:
    """The path that ops take for tensors of this kind, where no limit of a single op stands in the way."""
    backend = chosen_backend()
    if backend == "reference":
        return Path.FORCED
    on_gpu = device.type == "cuda"
    if not on_gpu and not (backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        return Path.DEVICE
    if not HAS_TRITON:
        return Path.NO_TRITON
    if on_gpu and (torch.version.hip or torch.cuda.get_device_properties(device.index).major < 8):
        return Path.OLD_GPU
    return Path.TRITON if dtype in KERNEL_DTYPES else Path.DTYPE


def use_kernel(op: str, x: Tensor, *others: Tensor | None, limit: Path | None = None, trains: bool = False) -> bool:
    """Whether a call to `op` on these tensors runs our kernel.

    `limit` is the op's own reason, if any, why not. `trains` says that the op has backward kernels.
    """
    device, tensors = x.device, [x]
    for tensor in others:
        if tensor is not None:
            if tensor.device != device:
                raise RuntimeError(f"Expected all tensors to be on one device, but found {device} and {tensor.device}")
            tensors.append(tensor)
    path = path_for(device, x.dtype)
    if path is Path.TRITON:
        path = limit or (Path.GRADIENT if not trains and needs_gradient(*tensors) else path)
        path = Path.TRANSFORM if _is_transformed() else Path.SUBCLASS if _has_subclass(tensors) else path
    if path is not Path.TRITON and path.value.startswith("reference") and chosen_backend() == "triton":
        raise RuntimeError(f"STRETTO_BACKEND=triton, but {op} cannot run: {path.value.removeprefix('reference: ')}")
    record(op, path)
    return path is Path.TRITON


def record(op: str, path: Path) -> None:
    if not torch.compiler.is_compiling() and (calls := _recording.get()) is not None:
        calls.append(Call(op, path))


def _has_subclass(tensors: list[Tensor]) -> bool:
    """Whether any has its own dispatch, and so perhaps no memory of its own. A compiled graph dispatches by itself."""
    return not torch.compiler.is_compiling() and any(type(x).__torch_dispatch__ is not _DISPATCH for x in tensors)


def _is_transformed() -> bool:
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def chosen_backend() -> str:
    backend = os.environ.get("STRETTO_BACKEND") or "auto"
    if backend not in ("auto", "triton", "reference"):
        raise ValueError(f"STRETTO_BACKEND must be auto, triton or reference, not {backend!r}")
    return backend
