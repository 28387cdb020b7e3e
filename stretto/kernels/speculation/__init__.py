from stretto.kernels.speculation.op import accept, begin, lay_out
from stretto.kernels.speculation.reference import REJECTED, Rows, Transcripts

__all__ = ["REJECTED", "Rows", "Transcripts", "accept", "begin", "lay_out"]
