"""From a hub name or a folder to a model."""

import dataclasses
import os

import torch

from stretto.errors import CheckpointError
from stretto.models.checkpoint import Checkpoint, read_json
from stretto.models.config import Config
from stretto.models.devices import DeviceLike, DtypeLike, check_fits, resolve_device, resolve_dtype
from stretto.models.families import family_of
from stretto.models.families.family import HEAD
from stretto.models.parameters import Placement, randomize
from stretto.models.spec import Spec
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
    for_generation: bool = False,
    random_weights: bool = False,
) -> Transformer:
    """`for_generation` makes 16 bits the default on a GPU, and assumes a head where the config names no class."""
    device, checkpoint = resolve_device(device), Checkpoint.open(source)
    config = Config(read_json(checkpoint.folder / "config.json"))
    family = family_of(config)
    config.require("quantization_config", {})
    spec = dataclasses.replace(family.read_spec(config), has_head=family.has_head(config, default=for_generation))
    if spec.heads % spec.kv_heads:
        raise CheckpointError(
            f"config.json gives {spec.heads} query heads, not a multiple of its {spec.kv_heads} key heads"
        )
    default_dtype = spec.half_dtype if for_generation and device.type == "cuda" else torch.float32
    placement = Placement(device, resolve_dtype(dtype, default_dtype))
    advice = "Choose a smaller model, a 16-bit dtype or another device"
    check_fits(f"{source} in {placement.dtype}", spec.parameter_count * placement.dtype.itemsize, device, advice)

    if random_weights:
        model = Transformer(spec, placement, checkpoint.folder)
        randomize(model, torch.Generator(device).manual_seed(0))
        return model.eval()
    stored = list_tensors(checkpoint.weight_files(), family.prefix)
    spec = _settle_head(spec, stored, family.embedding)
    model = Transformer(spec, placement, checkpoint.folder)
    read_weights(model, family.weights(spec), stored, family.strays)
    return model.eval()


def _settle_head(spec: Spec, stored: dict[str, StoredTensor], embedding: str) -> Spec:
    """A tied matrix may be stored under either name or both. If the two differ, the tensors outrank the config."""
    if HEAD in stored and (spec.tied_head or not spec.has_head):
        if spec.has_head and embedding in stored and not stored[HEAD].equals(stored[embedding]):
            return dataclasses.replace(spec, tied_head=False)
        head = stored.pop(HEAD)
        if spec.tied_head:
            stored.setdefault(embedding, head)
    return spec
