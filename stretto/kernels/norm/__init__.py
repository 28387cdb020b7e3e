from stretto.kernels.norm.op import add_and_normalize, is_small, normalize
from stretto.kernels.norm.reference import Norm

__all__ = ["Norm", "add_and_normalize", "is_small", "normalize"]
