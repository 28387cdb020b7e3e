"""The device and dtype that a user's arguments mean, and the memory that is left there."""

import psutil
import torch

DeviceLike = str | int | torch.device | None
DtypeLike = str | torch.dtype | None

_DTYPES = {
    "float32": torch.float32,
    "fp32": torch.float32,
    "float16": torch.float16,
    "fp16": torch.float16,
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
}


def resolve_device(device: DeviceLike) -> torch.device:
    """None means the current GPU if there is one, and otherwise the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        resolved = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu, cuda or cuda:N, not {device!r}")
    if resolved.type == "cpu":
        return torch.device("cpu")
    if (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"The device {resolved} was asked for, but torch sees {torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", torch.cuda.current_device() if resolved.index is None else resolved.index)


def resolve_dtype(dtype: DtypeLike, default: torch.dtype) -> torch.dtype:
    resolved = _DTYPES.get(dtype) if isinstance(dtype, str) else dtype or default
    if resolved is None or resolved not in _DTYPES.values():
        raise ValueError(f"dtype must be float32, float16 or bfloat16, not {dtype!r}")
    return resolved


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated, counting those that torch holds in reserve."""
    if device.type == "cpu":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def check_fits(what: str, size: int, device: torch.device, advice: str) -> None:
    if size > (free := free_memory(device)):
        raise MemoryError(
            f"{what} needs {size / 2**30:.2f} GiB, but {device} has {free / 2**30:.2f} GiB free. {advice}"
        )
