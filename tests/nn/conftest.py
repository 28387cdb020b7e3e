import pytest
import torch


@pytest.fixture(autouse=True)
def _no_tf32():
    """torch allows TF32 in convolutions and recurrent layers. We then use it, where cuDNN may not at a test's sizes."""
    switches = torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    yield
    for switch, precision in zip(switches, before, strict=True):
        switch.fp32_precision = precision
