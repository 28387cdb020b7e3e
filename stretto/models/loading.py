"""From a hub name or a folder to a model."""

import dataclasses
import os

import torch

from stretto.models.checkpoint import Checkpoint, read_json
from stretto.models.config import Config
from stretto.models.devices import DeviceLike, DtypeLike, check_fits, resolve_device, resolve_dtype
from stretto.models.families import family_of
from stretto.models.families.family import Family
from stretto.models.parameters import Placement, randomize
from stretto.models.spec import Spec, Task
from stretto.models.transformer import Transformer
from stretto.models.weights import StoredTensor, list_tensors, read_weights


def load(source: str | os.PathLike[str], device: DeviceLike = None, dtype: DtypeLike = None) -> Transformer:
    """Read a Hugging Face checkpoint, by hub name or from a folder, with the head that it names.

    The model is in eval mode, in fp32 unless `dtype` says otherwise, and on the GPU if there is one.
    """
    return build(source, device, dtype)


@torch.inference_mode(False)  # parameters made in inference mode could be neither trained nor watched for changes
def build(
    source: str | os.PathLike[str],
    device: DeviceLike,
    dtype: DtypeLike,
    *,
    for_serving: bool = False,
    random_weights: bool = False,
) -> Transformer:
    """`for_serving` makes 16 bits the default on a GPU, and lets a model generate though its config names no class."""
    device, checkpoint = resolve_device(device), Checkpoint.open(source)
    config = Config(read_json(checkpoint.folder / "config.json"))
    family = family_of(config)
    config.require("quantization_config", {})
    config.require("pruned_heads", {})
    spec = family.read_spec(config, family.task_of(config, for_serving))
    default_dtype = spec.half_dtype if for_serving and device.type == "cuda" else torch.float32
    placement = Placement(device, resolve_dtype(dtype, default_dtype))
    size = sum(
        weight.nbytes for weight in Transformer(spec, placement._replace(device=torch.device("meta"))).parameters()
    )
    check_fits(
        f"{source} in {placement.dtype}", size, device, "Choose a smaller model, a 16-bit dtype or another device"
    )

    if random_weights:
        model = Transformer(spec, placement, checkpoint.folder)
        randomize(model, torch.Generator(device).manual_seed(0))
        return model.eval()
    stored = list_tensors(checkpoint.weight_files(), family.canonical_name)
    spec = _settle_head(spec, family, stored)
    model = Transformer(spec, placement, checkpoint.folder)
    read_weights(model, family.weights(spec), stored, family.strays)
    return model.eval()


def _settle_head(spec: Spec, family: Family, stored: dict[str, StoredTensor]) -> Spec:
    """The tensors outrank the config: a head with a matrix of its own is not tied, and a pooler is optional."""
    head, headless = spec.head, dataclasses.replace(spec, head=None)
    if head is not None and head.task is Task.POOLING:
        own = {weight.theirs for weight in family.weights(spec)} - {
            weight.theirs for weight in family.weights(headless)
        }
        return spec if own & stored.keys() else headless
    table = next((stored[name] for name in family.token_tables if name in stored), None)
    matrix = stored.get(family.output_matrix)
    if head is not None and head.tied and table and matrix and not matrix.equals(table):
        return dataclasses.replace(spec, head=dataclasses.replace(head, tied=False))
    return spec
