from stretto.kernels.sampling.op import sample
from stretto.kernels.sampling.records import FAILED, MAX_TOP_LOGPROBS, RESULT_WORDS, Result, SamplerState, Settings

__all__ = ["FAILED", "MAX_TOP_LOGPROBS", "RESULT_WORDS", "Result", "SamplerState", "Settings", "sample"]
