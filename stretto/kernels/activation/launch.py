from torch import Tensor

from stretto.kernels import runtime
from stretto.kernels.activation.kernel import activation_kernel

BLOCK = 1024  # with 4 warps, one 16-byte load a thread


def _output(x: Tensor, activation: str, gated: bool) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // (2 if gated else 1))


@runtime.register(_output)
def activate(x: Tensor, activation: str, gated: bool) -> Tensor:
    y = _output(x, activation, gated)
    rows, width = y.shape
    runtime.launch(
        activation_kernel, (rows * runtime.ceil_div(width, BLOCK),), x, y, *x.stride(),
        WIDTH=width, ACTIVATION=activation, GATED=gated, BLOCK=BLOCK, num_warps=4,
    )  # fmt: skip
    return y
