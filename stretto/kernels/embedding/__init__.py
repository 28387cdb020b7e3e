from stretto.kernels.embedding.op import embed

__all__ = ["embed"]
