"""`stretto info`."""

import importlib.metadata
import platform
from typing import Annotated

import torch
import typer

import stretto
from stretto.cli.flags import DEVICE_FLAGS
from stretto.kernels import OPS, backend
from stretto.models.devices import resolve_device, resolve_dtype


def info(
    device: Annotated[str | None, typer.Option(help=DEVICE_FLAGS["device"][1])] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, float16 or bfloat16.")] = None,
) -> None:
    """Show the device, the versions in use, and the path that each op takes."""
    target = resolve_device(device)
    rows = {"stretto": stretto.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    rows["triton"] = importlib.metadata.version("triton") if backend.HAS_TRITON else "not installed"
    if target.type == "cuda":
        gpu = torch.cuda.get_device_properties(target)
        rows["cuda"] = str(torch.version.cuda)
        rows["device"] = f"{target}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    else:
        rows["device"] = f"cpu: {platform.machine()}, {torch.get_num_threads()} threads"
    path = backend.path_for(target, resolve_dtype(dtype, torch.float32))
    if path is backend.Path.TRITON:
        rows["plans"] = _plans(target)
    for op, limits in OPS.items():
        exceptions = [f"(or {limit})" for limit in limits] if path is backend.Path.TRITON else []
        rows[op] = " ".join([path, *exceptions])
    for name, value in rows.items():
        print(f"{name:16} {value}")


def _plans(device: torch.device) -> str:
    from stretto.kernels import runtime, tuning  # they import Triton

    gpu = runtime.hardware(device)
    count = sum(len(section["entries"]) for section in tuning.read_table(gpu).values())
    return f"{count} tuned in {tuning.table_path(gpu)}, and the rest by rule" if count else "by rule"
