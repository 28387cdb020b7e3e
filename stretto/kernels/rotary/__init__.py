from stretto.kernels.rotary.op import rotate_and_store
from stretto.kernels.rotary.reference import Rotation

__all__ = ["Rotation", "rotate_and_store"]
