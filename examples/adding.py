"""The adding problem: a TCN, an LSTM or a GRU reads 600 numbers, and must then give the sum of the two marked ones."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from examples import loop, measures
from stretto.models import small

SHORTEST, LENGTH = 20, 600
SHAPES: dict[str, dict[str, Any]] = {
    "tcn": dict(width=16, layers=7, kernel_size=4),  # its last output reads 763 elements
    "lstm": dict(width=32, memory_span=LENGTH),
    "gru": dict(width=32, memory_span=LENGTH),
}
RECIPES: dict[str, dict[str, Any]] = {
    "tcn": dict(steps=12000, learning_rate=4e-3, batch_size=16, growing_steps=1000),
    "lstm": dict(steps=4000, learning_rate=2e-2),
    "gru": dict(steps=4500, learning_rate=3e-2, growing_steps=500),
}


def config(encoder: Any) -> small.Config:
    return small.Config(encoder=encoder, problem="regression", features=2, outputs=1, **SHAPES[encoder])


def make_batch(size: int, length: int) -> loop.Batch:
    """An element is a number from 0 to 1, and its mark. Always to answer 1 scores 0.167."""
    numbers = torch.rand(size, length)
    marks = torch.zeros(size, length).scatter_(1, torch.rand(size, length).topk(2).indices, 1.0)
    return {"inputs": torch.stack([numbers, marks], 2), "labels": (numbers * marks).sum(1)}


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = loop.parser(__doc__, "adding", weight_decay=0.0, clip=0.02)
    parser.add_argument("--growing-steps", type=int, default=0, help="in which training sequences grow from 20 to 600")
    loop.add_encoder(parser, argv, RECIPES)
    args = loop.parse(parser, argv)
    length, held_out = (SHORTEST, 8) if args.quick else (LENGTH, 1000)
    validation, test = (make_batch(held_out, length) for _ in range(2))

    def epochs(epoch: int) -> Iterator[loop.Batch]:
        """In short sequences the marks are easy to find, which spares a long plateau."""
        for step in itertools.count(1):
            grown = min(step / max(args.growing_steps, 1), 1)
            yield make_batch(args.batch_size, round(SHORTEST * (length / SHORTEST) ** grown))

    model = small.Model(config(args.encoder))
    loop.train(model, epochs, lambda model: model(**validation).loss, args)
    with torch.no_grad():
        return measures.finish(model, args, {"test MSE": float(model(**test).loss)})


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # gradients fade into denormals over 600 steps, and those are slow on a CPU
    main()
