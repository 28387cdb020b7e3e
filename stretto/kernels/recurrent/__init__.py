from stretto.kernels.recurrent.op import recur, recur_once
from stretto.kernels.recurrent.reference import Timeline, Weights

__all__ = ["Timeline", "Weights", "recur", "recur_once"]
