from stretto.kernels.linear.op import linear
from stretto.kernels.linear.product import DISTINCT_ROWS, ROW_BUCKETS
from stretto.kernels.linear.quantized import Matrix, Quantized, dequantize, quantize

__all__ = ["DISTINCT_ROWS", "ROW_BUCKETS", "Matrix", "Quantized", "dequantize", "linear", "quantize"]
