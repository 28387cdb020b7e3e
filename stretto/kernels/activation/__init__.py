from stretto.kernels.activation.op import activate

__all__ = ["activate"]
