from stretto.kernels.linear.op import linear
from stretto.kernels.linear.product import ROW_BUCKETS
from stretto.kernels.linear.quantized import Matrix, Quantized, dequantize, quantize

__all__ = ["ROW_BUCKETS", "Matrix", "Quantized", "dequantize", "linear", "quantize"]
