from stretto.kernels.attention.op import attend, attend_joint, attention
from stretto.kernels.attention.reference import Extents, Pattern

__all__ = ["Extents", "Pattern", "attend", "attend_joint", "attention"]
