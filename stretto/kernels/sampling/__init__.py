from stretto.kernels.sampling.op import sample
from stretto.kernels.sampling.records import (
    FAILED,
    MAX_BEAMS,
    MAX_TOP_LOGPROBS,
    RESULT_WORDS,
    BeamResult,
    Histories,
    Result,
    SamplerState,
    Settings,
    mask_words,
)

__all__ = [
    "FAILED",
    "MAX_BEAMS",
    "MAX_TOP_LOGPROBS",
    "RESULT_WORDS",
    "BeamResult",
    "Histories",
    "Result",
    "SamplerState",
    "Settings",
    "mask_words",
    "sample",
]
