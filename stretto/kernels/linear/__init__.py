from stretto.kernels.linear.op import linear
from stretto.kernels.linear.quantized import Matrix, Quantized, dequantize, quantize

__all__ = ["Matrix", "Quantized", "dequantize", "linear", "quantize"]
