from typing import NamedTuple

from torch import Tensor

from stretto.models.head import Factors
from stretto.models.padding import unpack

Layers = tuple[Tensor, ...]


class Output(NamedTuple):
    """A forward pass's results, padded as its input was, with zeros at the padding. Read them by name."""

    loss: Tensor | None = None
    predictions: Tensor | tuple[Factors, Tensor, Tensor | None] | None = None  # logits, or factors, mask and places
    hidden_states: Layers = ()  # the embeddings and each layer's output, the last one normalised
    pooler_output: Tensor | None = None
    attentions: Layers | None = None  # each [batch, heads, queries, keys]
    cross_attentions: Layers | None = None
    encoder_hidden_states: Layers | None = None
    encoder_attentions: Layers | None = None

    @property
    def logits(self) -> Tensor | None:
        """[batch, length, outputs], or [batch, classes]; None for a model with no such head.

        Where a loss over the vocabulary did without them, they are computed on each access.
        """
        if self.predictions is None or isinstance(self.predictions, Tensor):
            return self.predictions
        factors, mask, places = self.predictions
        return unpack(factors.multiply(), mask, places)

    @property
    def last_hidden_state(self) -> Tensor:
        return self.hidden_states[-1]
