"""Models with 8-bit weights: the copy of one that is in memory, and the head that must keep its precision."""

import copy

import torch

from stretto.models.block import Block
from stretto.models.checkpoint import Files
from stretto.models.devices import DeviceLike, DtypeLike, check_fits, resolve_device, resolve_dtype
from stretto.models.parameters import Placement, QuantizedMatrix, named_weights, storage_of
from stretto.models.spec import Spec
from stretto.models.transformer import Transformer
from stretto.models.weights import row_chunks

MAX_LOGIT_NOISE = 0.1  # a standard deviation. Noise of this size on every logit raises perplexity by 0.5%


@torch.inference_mode(False)
@torch.no_grad()
def quantized_copy(model: Transformer, kind: str, device: DeviceLike = None, dtype: DtypeLike = None) -> Transformer:
    """A model with "int8" or "fp8" weights that shares nothing with `model`. None keeps its device, or its dtype."""
    target = model.device if device is None else resolve_device(device)
    placement = Placement(target, resolve_dtype(dtype, model.dtype), storage_of(kind, target))
    if model.quantization:
        raise ValueError(f"This model's weights are already {model.quantization}")
    check_model_fits(model.spec, placement)
    made = Transformer(model.spec, placement, copy.deepcopy(model.config), Files(model.files))
    originals, weights = named_weights(model), named_weights(made)
    shapes = [{(name, weight.shape) for name, weight in side.items()} for side in (originals, weights)]
    if changed := sorted(shapes[0] ^ shapes[1]):
        raise ValueError(f"This model cannot be quantised, because {changed[0][0]} is not as its config describes")
    for name, weight in weights.items():
        if isinstance(weight, QuantizedMatrix):
            for rows in row_chunks(weight.shape):
                weight.store(rows.start, model.get_parameter(name)[rows])
        else:
            weight.copy_(model.get_parameter(name))
    if widened := widen_noisy_head(made):
        made.get_parameter(widened).copy_(model.get_parameter(widened))
    return made.requires_grad_(False).eval()


def check_model_fits(spec: Spec, placement: Placement) -> None:
    unallocated = Transformer(spec, placement._replace(device=torch.device("meta")), {}, Files())
    size = sum(weight.nbytes for weight in named_weights(unallocated).values())
    advice = "Choose a smaller model, a 16-bit dtype, 8-bit weights or another device"
    check_fits(f"The model in {placement.storage or placement.dtype}", size, placement.device, advice)


def widen_noisy_head(model: Transformer) -> str | None:
    """Where 8 bits could disturb the logits, give the head an unfilled matrix in the model's dtype, and its name."""
    if model.head is None:
        return None
    owner, name = (model, "token_table") if model.head.spec.tied else (model.head, "weight")
    matrix = getattr(owner, name)
    if not isinstance(matrix, QuantizedMatrix) or logit_noise(model, matrix) <= MAX_LOGIT_NOISE:
        return None
    shape, placement = matrix.shape, Placement(model.device, model.dtype)
    del matrix
    delattr(owner, name)
    size = shape.numel() * placement.dtype.itemsize
    check_fits("The output head, which 8 bits would spoil,", size, placement.device, "Choose another device")
    setattr(owner, name, placement.parameter(*shape))
    return name if owner is model else f"head.{name}"


def logit_noise(model: Transformer, matrix: QuantizedMatrix) -> float:
    """The standard deviation that rounding to int8 adds to a logit, for the longest input that the head can get.

    A weight's error is uniform over one step, which is its row's scale. The input comes from a norm, so it is longest
    when it lies wholly along the largest gain. Trained models do come close to that, which is what spoils a head.
    """
    head, last_block = model.head, model.body.blocks[-1]
    assert head is not None
    assert isinstance(last_block, Block)
    norm = head.norm or model.body.norm or last_block.mlp_norm
    longest = norm.weight.float().abs().max() * len(norm.weight) ** 0.5
    if norm.bias is not None:
        longest = longest + norm.bias.float().norm()
    return (longest * (matrix.scales.square().mean() / 12).sqrt()).item() * head.spec.scale
