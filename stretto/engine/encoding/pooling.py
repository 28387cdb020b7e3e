"""How a checkpoint turns token states into one embedding, as its sentence-transformers files say."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.errors import CheckpointError
from stretto.models.batch import Batch
from stretto.models.checkpoint import Files

# Older files have a flag for each mode. Several modes are concatenated in this order.
_MODE_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    normalized: bool = False
    prefix: str = ""  # the checkpoint's default prompt
    columns: int | None = None  # how many leading columns it keeps, after normalising

    def __call__(self, states: Tensor, batch: Batch) -> Tensor:
        """states: [tokens, width]. Gives fp32 [sequences, modes * width]."""
        pooled = torch.cat([_pool(mode, states.float(), batch) for mode in self.modes], 1)
        return (F.normalize(pooled) if self.normalized else pooled)[:, : self.columns]


def read_pooling(files: Files) -> Pooling:
    config, normalized = {}, False
    for module in files.json("modules.json", list):
        kind, path = str(module.get("type")).rpartition(".")[2], module.get("path")
        if kind == "Pooling":
            if not (config := files.json(f"{path}/config.json")):
                raise CheckpointError(f"modules.json names {path}, which has no config.json")
        elif kind == "Normalize":
            normalized = True
        elif kind != "Transformer":
            raise CheckpointError(f"modules.json has a module of the type {kind}, which Stretto does not implement")
    chosen = config.get("pooling_mode") or [
        mode for mode, flag in _MODE_FLAGS.items() if config.get(f"pooling_mode_{flag}")
    ]
    modes = (chosen,) if isinstance(chosen, str) else tuple(chosen) or ("mean",)
    if unknown := set(modes) - _MODE_FLAGS.keys():
        raise CheckpointError(f"Stretto does not implement the pooling mode {unknown.pop()!r}")
    settings = files.json("config_sentence_transformers.json")
    prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"), "")
    if prefix and not config.get("include_prompt", True):
        raise CheckpointError("Stretto does not implement pooling that leaves out the prompt (include_prompt)")
    return Pooling(modes, normalized, prefix, settings.get("truncate_dim"))


def _pool(mode: str, states: Tensor, batch: Batch) -> Tensor:
    starts, lengths, _ = batch.queries
    if mode in ("cls", "lasttoken"):
        return states.index_select(0, starts if mode == "cls" else starts + lengths - 1)
    if mode == "weightedmean":
        states = states * (batch.positions[:, None] + 1)
    # `unsafe` only skips a check of the lengths, which would wait for the device.
    reduced = torch.segment_reduce(states, mode if mode in ("max", "mean") else "sum", lengths=lengths, unsafe=True)
    if mode == "weightedmean":
        return reduced / (lengths * (lengths + 1.0) / 2)[:, None]
    return reduced / lengths[:, None].sqrt() if mode == "mean_sqrt_len_tokens" else reduced
