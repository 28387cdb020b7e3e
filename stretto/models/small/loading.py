"""From a saved folder to a small model."""

import os

import safetensors
import safetensors.torch
import torch

from stretto.errors import CheckpointError
from stretto.models.checkpoint import Checkpoint
from stretto.models.devices import DeviceLike, DtypeLike, resolve_device, resolve_dtype
from stretto.models.small.config import Config
from stretto.models.small.model import Model


def load(source: str | os.PathLike[str], device: DeviceLike = None, dtype: DtypeLike = None) -> Model:
    """The model is in eval mode, in fp32 unless `dtype` says otherwise, and on the GPU if there is one."""
    return build(Checkpoint.open(source), device, dtype)


@torch.inference_mode(False)  # parameters made in inference mode could not be trained
def build(checkpoint: Checkpoint, device: DeviceLike, dtype: DtypeLike) -> Model:
    device, dtype = resolve_device(device), resolve_dtype(dtype, torch.float32)
    config, source = Config.from_json(checkpoint.config()), checkpoint.hub_name or checkpoint.folder
    tensors: dict[str, torch.Tensor] = {}
    for file in checkpoint.weight_files():
        try:
            tensors |= safetensors.torch.load_file(file)
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{file} is not a valid safetensors file: {error}") from error
    with torch.device("meta"):  # nothing is allocated, or drawn from the random stream, before the tensors fit
        model = Model(config)
    try:
        model.load_state_dict({name: tensor.to(dtype, copy=True) for name, tensor in tensors.items()}, assign=True)
    except RuntimeError as error:
        raise CheckpointError(f"The tensors of {source} do not fit its config.json. {error}") from None
    return model.to(device).eval()
