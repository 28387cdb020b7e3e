import torch
from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.checks import expect
from stretto.kernels.sampling import reference
from stretto.kernels.sampling.records import SamplerState, Settings

if backend.HAS_TRITON:
    from stretto.kernels.sampling import launch


def sample(logits: Tensor, settings: Tensor, state: SamplerState, *, overlap: bool = False) -> Tensor:
    """Choose a token for each row of fp32 logits, and note it in the row's seat of `state`.

    `settings` holds a packed `Settings` a row. Returns a packed `Result` a row; words that a row did not ask for
    are undefined. `overlap` promises that no kernel still in flight writes the settings.
    """
    expect("logits", logits, (None, None), torch.float32)
    (rows, vocabulary), seats = logits.shape, len(state.last_tokens)
    expect("settings", settings, (rows, len(Settings._fields)), torch.int32)
    expect("last_tokens", state.last_tokens, (seats,), torch.int32)
    expect("counts", state.counts, (seats, vocabulary), torch.int32)
    expect("bias", state.bias, (seats, vocabulary), torch.float32)
    expect("is_eos", state.is_eos, (vocabulary,), torch.bool)
    if not all(tensor.is_contiguous() for tensor in (settings, *state)):
        raise RuntimeError("The sampler's settings and state must be contiguous")
    if not backend.use_kernel("sampling", logits, settings, *state):
        return reference.sample(logits, settings, state)
    return launch.sample(logits, settings, state, overlap)
