"""`x @ weight.T + bias` through the fastest of torch's own routines, for the calls that our kernels do not take."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.kernels.autograd import is_autocast, needs_gradient
from stretto.kernels.linear.quantized import Matrix, Quantized, dequantize, widened_bands

MAX_ROWS = 64  # up to here a few more rows may mean another kernel. Past it, only 8-bit weights and ROW_BUCKETS do
ROW_BUCKETS = tuple(2**power for power in range(12))  # the counts that have plans. The last stands for any more too
# For warming up: each count at which a step's kernels may change, the linear layer's or attention's.
DISTINCT_ROWS = (*range(1, MAX_ROWS + 1), *(bucket // 2 + 1 for bucket in ROW_BUCKETS if bucket > MAX_ROWS))


def product(x: Tensor, weight: Matrix, bias: Tensor | None, float_output: bool) -> Tensor:
    """x: [rows, inputs]. With `float_output`, 16-bit inputs give fp32."""
    widen = float_output and x.dtype.itemsize == 2
    if isinstance(weight, Quantized) and x.is_cpu and is_plain_inference(x, bias):
        y = _add_bias(_dequantizing(x, weight), bias)
        return y if widen else y.to(x.dtype)
    weight = dequantize(weight)
    if not is_plain_inference(x, weight, bias):
        y = F.linear(x, weight, bias)
    elif widen and x.is_cuda:
        y = _add_bias(torch.mm(x, weight.T, out_dtype=torch.float32), bias)
    elif not (x.is_cpu and x.dtype == torch.float32 and weight.is_contiguous() and x.numel() and weight.numel()):
        y = F.linear(x, weight, bias)
    elif len(x) <= (4 if x.shape[1] <= 1024 else 2):
        y = _add_bias(_banded(x, weight), bias)
    elif torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        y = _by_onednn(x, weight, bias)
    else:
        y = F.linear(x, weight, bias)
    return y.float() if widen else y


def is_plain_inference(x: Tensor, *parameters: Tensor | None) -> bool:
    """The special routines have no gradients and ignore autocast."""
    return not (needs_gradient(x, *parameters) or torch.compiler.is_compiling() or is_autocast(x))


def _banded(x: Tensor, weight: Tensor) -> Tensor:
    """Give each thread a band of the weights. BLAS often runs so thin a product on one core, far below bandwidth."""
    (rows, inputs), bands = x.shape, torch.get_num_threads()
    whole = len(weight) // bands * bands
    columns = x.contiguous().T
    y = torch.bmm(weight[:whole].view(bands, whole // bands, inputs), columns.expand(bands, inputs, rows))
    y = y.view(whole, rows)
    if whole < len(weight):
        y = torch.cat([y, weight[whole:] @ columns])
    return y.T.contiguous()


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear goes to MKL, which runs at half of oneDNN's speed on AMD processors."""
    multiply = torch.ops.mkldnn._linear_pointwise
    # At these sizes the transposed product is the faster, even with the copy of its result.
    if 8 <= len(x) <= 64 and len(x) * len(weight) <= 1 << 21:
        return _add_bias(multiply(weight, x.contiguous(), None, "none", [], "").T.contiguous(), bias)
    return multiply(x, weight, bias if bias is None else bias.contiguous(), "none", [], "")


def _dequantizing(x: Tensor, weight: Quantized) -> Tensor:
    """Widen one band of the weights at a time, in the cache, so the whole never exists. Gives fp32 or more."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    y = wide.new_empty(len(x), len(weight.values))
    for outputs, band in widened_bands(weight.values):
        torch.mul(product(wide, band.to(wide.dtype), None, False), weight.scales[outputs], out=y[:, outputs])
    return y


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y.add_(bias)
