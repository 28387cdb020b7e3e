"""Generation with a paged KV cache and continuous batching."""

from stretto.engine.engine import Engine
from stretto.engine.generation import Completion, Generation

__all__ = ["Completion", "Engine", "Generation"]
