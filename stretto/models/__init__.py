"""One transformer for every checkpoint family, and the code that fills it from Hugging Face files."""

from stretto.models.loading import create, load
from stretto.models.transformer import Transformer

__all__ = ["Transformer", "create", "load"]
