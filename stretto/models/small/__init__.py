"""Small models over the recurrent and convolution layers, made to be trained from scratch."""

from stretto.models.small.config import MODEL_TYPE, Config
from stretto.models.small.loading import build, load
from stretto.models.small.model import Model, Output

__all__ = ["MODEL_TYPE", "Config", "Model", "Output", "build", "load"]
