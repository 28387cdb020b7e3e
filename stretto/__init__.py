"""Sequence models on hand-written Triton kernels, with a KV-cached generation engine."""

from stretto.engine import Completion, Engine, Generation
from stretto.errors import CheckpointError, GenerationError
from stretto.kernels.backend import record_paths
from stretto.models import load

__version__ = "0.1.0"
__all__ = ["CheckpointError", "Completion", "Engine", "Generation", "GenerationError", "load", "record_paths"]
