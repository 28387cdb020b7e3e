"""Writes checkpoints so that an interrupted save never leaves a broken one."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from stretto.models.checkpoint import WEIGHTS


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
    exists = target.is_dir()
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target if exists else target.parent) as scratch:
        staged = Path(scratch, "checkpoint")
        files = dict(copied_files) | {"config.json": f"{json.dumps(config, indent=2)}\n".encode()}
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
