"""A TCN, an LSTM or a GRU of 300,000 parameters predicts each next chord of Bach's chorales."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from examples import corpora, loop, measures
from stretto.models import small

SOURCE = "Boulanger-Lewandowski et al. 2012's split of the JSB Chorales; docs/small-models.md says how to get it"
KEYS = 88
SHAPES: dict[str, dict[str, Any]] = {
    "tcn": dict(width=152, layers=3, kernel_size=2, dropout=0.5),
    "lstm": dict(width=224, dropout=0.3),
    "gru": dict(width=264, dropout=0.3),
}
RECIPES: dict[str, dict[str, Any]] = {
    "tcn": dict(steps=7000, learning_rate=5e-3, weight_decay=0.3, autocast=True),
    "lstm": dict(steps=500, learning_rate=2e-2, weight_decay=0.1),
    "gru": dict(steps=400, learning_rate=1e-2, weight_decay=0.1),
}


def config(encoder: Any) -> small.Config:
    return small.Config(
        encoder=encoder, head="next", problem="multi_label", features=KEYS, outputs=KEYS, **SHAPES[encoder]
    )


def read_rolls(args: argparse.Namespace, split: str) -> list[Tensor]:
    """Piano rolls: [steps, KEYS], with 1 where a key is down."""
    if args.quick:
        chorales = [torch.randint(30, 60, (length, 4)).tolist() for length in range(5, 13)]
    else:
        chorales = json.loads(corpora.data_path(args).read_text())[split]
    rolls = [torch.zeros(len(chorale), KEYS) for chorale in chorales]
    for roll, chorale in zip(rolls, chorales, strict=True):
        for step, keys in enumerate(chorale):
            roll[step, keys] = 1
    return rolls


def chord_nll(model: torch.nn.Module, examples: list[loop.Batch]) -> float:
    """Summed over the keys and averaged over the steps, as it is published."""
    return KEYS * measures.next_element_loss(model, measures.padded_batches(examples))


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = loop.parser(__doc__, "chorales", batch_size=4, clip=1 / KEYS)  # the model's loss is a mean over the keys
    parser.add_argument("--data", type=Path, help=f"a JSON file of {SOURCE}")
    loop.add_encoder(parser, argv, RECIPES)
    args = loop.parse(parser, argv)
    training, validation, test = (
        [{"inputs": roll, "labels": roll} for roll in read_rolls(args, split)] for split in ("train", "valid", "test")
    )

    model = small.Model(config(args.encoder))
    # Most keys are up most of the time. Starting from how often saves the first epochs.
    model.head.bias.data = torch.cat([example["labels"] for example in training]).mean(0).logit(1e-4)
    loop.train(model, loop.bucketed(training, args), lambda model: chord_nll(model, validation), args)
    return measures.finish(model, args, {"test NLL": chord_nll(model, test)})


if __name__ == "__main__":
    main()
