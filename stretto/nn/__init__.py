"""Drop-in layers: torch.nn's constructors, state_dict keys, shapes and errors, on our kernels."""

from stretto.nn import functional
from stretto.nn.acceleration import accelerate
from stretto.nn.cells import GRUCell, LSTMCell, RNNCell
from stretto.nn.convolution import Conv1d
from stretto.nn.loss import CrossEntropyLoss
from stretto.nn.multihead import MultiheadAttention
from stretto.nn.normalization import LayerNorm, RMSNorm
from stretto.nn.recurrent import GRU, LSTM, RNN
from stretto.nn.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

# `accelerate` puts each class here in the place of torch's of the same name.
__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Conv1d",
    "CrossEntropyLoss",
    "GRUCell",
    "LSTMCell",
    "LayerNorm",
    "MultiheadAttention",
    "RMSNorm",
    "RNNCell",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "accelerate",
    "functional",
]
