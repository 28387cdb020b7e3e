"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub. Only JSON, templates and safetensors are read."""

import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub

from stretto.errors import CheckpointError

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
_COMPANIONS = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.txt",
    *("vocab.json", "merges.txt", "*.spm", "spiece.model"),  # never read here, but kept by a save
    "added_tokens.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*Pooling/config.json",
]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    hub_name: str | None = None

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> "Checkpoint":
        """A hub checkpoint's weights are fetched only later, once its config has been accepted."""
        path = Path(source).expanduser()
        if path.is_dir():
            checkpoint = cls(path.absolute())
        elif not isinstance(source, str) or path.exists() or path.is_absolute() or source.startswith("."):
            raise CheckpointError(f"{source} is not a folder")
        else:
            checkpoint = cls(_download(source, ["config.json", WEIGHTS_INDEX, *_COMPANIONS]), source)
        if not (checkpoint.folder / "config.json").is_file():
            raise CheckpointError(f"{source} has no config.json")
        return checkpoint

    def config(self) -> Any:
        return read_json(self.folder / "config.json")

    def companions(self) -> "Files":
        found = (file for pattern in _COMPANIONS for file in self.folder.glob(pattern))
        return Files({file.relative_to(self.folder).as_posix(): file.read_bytes() for file in found})

    def weight_files(self) -> list[Path]:
        names = [WEIGHTS]
        if not (self.folder / WEIGHTS).is_file() and (index := read_json(self.folder / WEIGHTS_INDEX)):
            shards = index.get("weight_map")
            if not isinstance(shards, dict) or not all(map(_is_shard_name, shards.values())):
                raise CheckpointError(f"{WEIGHTS_INDEX} must map each tensor to a .safetensors file beside it")
            names = sorted(set(shards.values()))
        files = [self.folder / name for name in names]
        if self.hub_name and not all(file.is_file() for file in files):
            _download(self.hub_name, names, revision=self.folder.name)  # a snapshot's folder is named for its commit
        for file in files:
            if not file.is_file() and file.name != WEIGHTS:
                raise CheckpointError(f"{WEIGHTS_INDEX} names the shard {file.name}, which is not in {self.folder}")
            if not file.is_file():
                raise CheckpointError(
                    f"{self.hub_name or self.folder} has no {file.name}. Stretto reads safetensors only: "
                    "pickle files such as pytorch_model.bin can run code, and are never opened"
                )
        return files


class Files(dict[str, bytes]):
    """A checkpoint's tokenizer and settings, by relative name. They are read once, so its folder may then go."""

    def json(self, name: str, kind: type = dict) -> Any:
        """The object, or list, in a JSON file, or an empty one if there is no such file."""
        return _parse(name, self[name], kind) if name in self else kind()

    def text(self, name: str) -> str:
        return io.TextIOWrapper(io.BytesIO(self[name]), encoding="utf-8-sig").read()


def read_json(path: Path) -> Any:
    """The object in a JSON file, or an empty one if there is no such file."""
    return _parse(path, path.read_bytes(), dict) if path.is_file() else {}


def _parse(name: object, content: bytes, kind: type) -> Any:
    try:
        values = json.loads(content)
    except ValueError as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(values, kind):
        raise CheckpointError(f"{name} must hold a JSON {'object' if kind is dict else 'list'}")
    return values


def _is_shard_name(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and Path(name).name == name


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files))
    except Exception as error:  # the hub client's errors share no base class with those of its HTTP library
        raise CheckpointError(f"{name!r} is not a folder, and could not be downloaded: {error}") from error
