from stretto.kernels.attention_weights.op import attend_with_weights

__all__ = ["attend_with_weights"]
