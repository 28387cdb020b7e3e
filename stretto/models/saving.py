"""Writes checkpoints so that an interrupted save never leaves a file half written."""

import glob
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from stretto.models.checkpoint import WEIGHTS, Checkpoint

ABANDONED_SECONDS = 3600  # what a killed save left behind is removed once it cannot be a save under way


def gathered(model: torch.nn.Module) -> dict[str, Tensor] | None:
    """The whole state. Where it is sharded, the ranks gather it together, and all but the first get None."""
    state: dict[str, Any] = model.state_dict()
    if not any(hasattr(x, "full_tensor") for x in state.values()):
        return state
    whole = {name: x.full_tensor().cpu() if hasattr(x, "full_tensor") else x for name, x in state.items()}
    return whole if torch.distributed.get_rank() == 0 else None


def write_checkpoint(
    folder: str | os.PathLike[str],
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    copied_files: Iterable[tuple[str, bytes]] = (),
) -> None:
    """Write config.json, model.safetensors and the other files, given by relative name and content.

    All are complete on disk before any takes its name. A new folder appears whole, by one rename. In an existing
    one each file is replaced by a rename, and files that are not ours stay.
    """
    target = Path(folder).expanduser().absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    files = dict(copied_files) | {"config.json": f"{json.dumps(config, indent=2)}\n".encode()}
    if exists := target.is_dir():
        _check_for_another_model(Checkpoint(target), files)
    place, prefix = target if exists else target.parent, f".saving-{target.name}-"
    for leftover in place.glob(f"{glob.escape(prefix)}*"):
        if time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS:
            shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=place) as scratch:
        staged = Path(scratch, "checkpoint")
        for name, content in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(content)
        # Copied, because safetensors refuses tensors that share memory, as the parts of a stacked matrix do.
        owned = {
            name: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()
        }
        safetensors.torch.save_file(owned, staged / WEIGHTS, metadata={"format": "pt"})
        (staged / WEIGHTS).chmod((staged / "config.json").stat().st_mode)  # safetensors may make it private
        names = [WEIGHTS, *files]
        for name in names:
            with (staged / name).open("rb+") as file:
                os.fsync(file.fileno())
        if not exists:
            staged.rename(target)
            return
        for name in names:
            (target / name).parent.mkdir(exist_ok=True)
            (staged / name).replace(target / name)


def _check_for_another_model(existing: Checkpoint, files: Mapping[str, bytes]) -> None:
    """Files that we do not replace would be read as ours. They may be the user's own, so they are not deleted."""
    old, new = existing.config(), json.loads(files["config.json"])
    differs = any(old.get(name) != new.get(name) for name in {*old, *new} - {"dtype", "torch_dtype", "problem_type"})
    if old and differs and (stale := sorted(existing.companions().keys() - files.keys())):
        raise FileExistsError(f"{existing.folder} has another model's {', '.join(stale)}. Move them, or save elsewhere")
