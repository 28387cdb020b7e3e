from stretto.kernels.linear.op import linear

__all__ = ["linear"]
