"""Stock modules on a padded batch under autocast, with backward, before and after `accelerate`. Host time counts."""

import pytest
import torch
from torch import nn

from bench.harness import DEVICE, ON_GPU
from bench.passes import HALF, race_passes, with_twin
from bench.report import OURS

pytestmark = pytest.mark.gpu

BATCH, SHORTEST, LONGEST, WIDTH, HEADS, HIDDEN, LAYERS = 64, 32, 512, 768, 12, 3072, 6
MAX_ERROR = 0.05  # of a result's norm; both sides round to bf16 at every product of every layer


class Padded(nn.Module):
    """Calls an encoder or an attention layer. Only the positions that are not padding count."""

    def __init__(self, module):
        super().__init__()
        self.module, self.options = module, {}

    def forward(self, x, padding):
        with torch.autocast(DEVICE.type, HALF, enabled=ON_GPU):
            if isinstance(self.module, nn.MultiheadAttention):
                y = self.module(x, x, x, padding, **self.options)[0]
            else:
                y = self.module(x, src_key_padding_mask=padding, **self.options)
        return y.masked_fill(padding[..., None], 0)


def race_padded(benchmark, build, options, our_options, layers, weights_a_layer):
    """`build` takes the rate of dropout. The limit counts the matrix products alone."""

    def contenders(dropout):
        modules = with_twin(Padded(build(dropout)))
        modules["eager"].options, modules[OURS].options = options, options | our_options
        return modules

    lengths = torch.randint(SHORTEST, LONGEST + 1, (BATCH,), device=DEVICE)
    x, padding = (
        torch.randn(BATCH, LONGEST, WIDTH, device=DEVICE),
        torch.arange(LONGEST, device=DEVICE) >= lengths[:, None],
    )
    rows = lengths if our_options.get("skip_padding") else torch.full_like(lengths, LONGEST)
    flops = 6 * layers * int((rows * (weights_a_layer + 2 * WIDTH * lengths)).sum())
    race_passes(
        benchmark, contenders(0.1), [x, padding], True, checked=contenders(0.0), max_error=MAX_ERROR, flops=flops
    )


@pytest.mark.quick
@pytest.mark.parametrize("skip_padding", [False, True], ids=["same-numbers", "skip-padding"])
def test_padded_encoder(skip_padding, benchmark):
    def build(dropout):
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, dropout, "gelu", batch_first=True, device=DEVICE)
        return nn.TransformerEncoder(layer, LAYERS)

    race_padded(benchmark, build, {}, dict(skip_padding=skip_padding), LAYERS, WIDTH * (4 * WIDTH + 2 * HIDDEN))


@pytest.mark.parametrize("need_weights", [False, True], ids=["no-weights", "weights"])
def test_padded_multihead_attention(need_weights, benchmark):
    def build(dropout):
        return nn.MultiheadAttention(WIDTH, HEADS, dropout, batch_first=True, device=DEVICE)

    race_padded(benchmark, build, dict(need_weights=need_weights), {}, 1, 4 * WIDTH**2)
