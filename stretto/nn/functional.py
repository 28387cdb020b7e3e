"""torch.nn.functional's functions on our kernels, with torch's signatures. Extras are keyword-only."""

from stretto.nn.attention import scaled_dot_product_attention
from stretto.nn.convolution import conv1d, conv1d_step
from stretto.nn.loss import cross_entropy, linear_cross_entropy
from stretto.nn.normalization import layer_norm, rms_norm

__all__ = [
    "conv1d",
    "conv1d_step",
    "cross_entropy",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "scaled_dot_product_attention",
]
