"""One set of random weights, as a Stretto engine and as the same model in transformers."""

import tempfile
from typing import Any

import torch

import stretto
from bench.harness import DEVICE
from stretto.models.families import FAMILIES


@torch.no_grad()
def peer_of(model: Any, config: Any, auto_class: Any) -> Any:
    family = FAMILIES[config.model_type]
    with DEVICE:
        peer = auto_class.from_config(config, dtype=model.dtype).eval()
    theirs = {family.canonical_name(name): x for name, x in peer.state_dict().items()}
    for weight in family.weights(model.spec):
        theirs[weight.theirs].copy_(weight.view(model))
    return peer


def twins(config: Any, auto_class: Any, **limits: Any) -> tuple[stretto.Engine, Any]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        engine = stretto.Engine(folder, random_weights=True, **limits)
    return engine, peer_of(engine.model, config, auto_class)
