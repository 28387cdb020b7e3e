from stretto.kernels.cross_entropy.op import cross_entropy, linear_cross_entropy
from stretto.kernels.cross_entropy.reference import Criterion

__all__ = ["Criterion", "cross_entropy", "linear_cross_entropy"]
