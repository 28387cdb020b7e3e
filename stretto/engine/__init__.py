"""Generation with a paged KV cache and continuous batching, and encoding on packed batches."""

from stretto.engine.encoding.results import Prediction, Ranked, Tag
from stretto.engine.engine import Engine
from stretto.engine.generation import Completion, Generation

__all__ = ["Completion", "Engine", "Generation", "Prediction", "Ranked", "Tag"]
