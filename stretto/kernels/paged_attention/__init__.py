from stretto.kernels.paged_attention.op import decode_attention
from stretto.kernels.paged_attention.reference import CacheLayer, arrival_counters

__all__ = ["CacheLayer", "arrival_counters", "decode_attention"]
