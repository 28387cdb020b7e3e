from stretto.kernels.norm.op import add_and_normalize, normalize
from stretto.kernels.norm.reference import Norm

__all__ = ["Norm", "add_and_normalize", "normalize"]
