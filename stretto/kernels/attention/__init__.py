from stretto.kernels.attention.op import attention
from stretto.kernels.attention.reference import Extents

__all__ = ["Extents", "attention"]
