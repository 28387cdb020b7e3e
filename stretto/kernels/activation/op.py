from torch import Tensor

from stretto.kernels import backend
from stretto.kernels.activation import reference
from stretto.kernels.checks import expect

if backend.HAS_TRITON:
    from stretto.kernels.activation import launch


def activate(x: Tensor, activation: str, *, gated: bool = False) -> Tensor:
    """Activate x: [rows, width]. When `gated`, the activated first half of each row multiplies the second."""
    expect("x", x, (None, None))
    check_activation(activation, gated, x.shape[1])
    if not backend.use_kernel("activation", x):
        return reference.activate(x, activation, gated)
    return launch.activate(x, activation, gated)


def check_activation(activation: str | None, gated: bool, width: int) -> None:
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(reference.ACTIVATIONS)}, not {activation!r}")
    if gated and width % 2:
        raise RuntimeError(f"A gated activation needs an even width, but got {width}")
