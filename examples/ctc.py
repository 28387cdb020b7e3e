"""A bidirectional LSTM learns with CTC to transcribe noisy frames, never being told where a symbol starts or ends."""

import itertools
from collections.abc import Sequence

import torch

from examples import loop, measures
from stretto.data import pad
from stretto.models import small

SYMBOLS, FEATURES, NOISE = 10, 12, 0.5
SOUNDS = torch.randn(1 + SYMBOLS, FEATURES, generator=torch.Generator().manual_seed(0))  # class 0 is CTC's blank


def make_example() -> loop.Batch:
    """From 2 to 8 symbols. Each one's sound swells and fades over 3 to 8 frames, and the next follows at once."""
    labels = torch.randint(1, 1 + SYMBOLS, (int(torch.randint(2, 9, ())),))
    swells = [torch.linspace(0, torch.pi, frames + 2)[1:-1].sin() for frames in torch.randint(3, 9, labels.shape)]
    frames = torch.cat([swell[:, None] * SOUNDS[label] for swell, label in zip(swells, labels, strict=True)])
    return {"inputs": frames + NOISE * torch.randn_like(frames), "labels": labels}


def make_batch(size: int) -> loop.Batch:
    return pad([make_example() for _ in range(size)])


def edit_distance(first: Sequence[int], second: Sequence[int]) -> int:
    costs = list(range(len(second) + 1))
    for row, symbol in enumerate(first, 1):
        above, costs = costs, [row]
        for other, (diagonal, up) in zip(second, itertools.pairwise(above), strict=True):
            costs.append(min(diagonal + (symbol != other), up + 1, costs[-1] + 1))
    return costs[-1]


def label_error_rate(model: small.Model, batch: loop.Batch) -> float:
    truths = [labels[labels > 0].tolist() for labels in batch["labels"]]
    guesses = model.transcribe(batch["inputs"], batch["attention_mask"])
    return sum(map(edit_distance, guesses, truths)) / sum(map(len, truths))


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    args = loop.parse(loop.parser(__doc__, "ctc", steps=1000, learning_rate=1e-2), argv)
    validation, test = (make_batch(8 if args.quick else 1000) for _ in range(2))
    config = small.Config(
        encoder="lstm", bidirectional=True, head="ctc", features=FEATURES, outputs=1 + SYMBOLS, width=48
    )
    model, epochs = small.Model(config), loop.generated(lambda: make_batch(args.batch_size))
    loop.train(model, epochs, lambda model: label_error_rate(model, validation), args)
    return measures.finish(model, args, {"test label error rate": label_error_rate(model, test)})


if __name__ == "__main__":
    main()
