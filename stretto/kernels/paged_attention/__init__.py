from stretto.kernels.paged_attention.op import decode_attention
from stretto.kernels.paged_attention.reference import CacheLayer, Lineage, arrival_counters

__all__ = ["CacheLayer", "Lineage", "arrival_counters", "decode_attention"]
