"""What the small models' examples measure on held-out batches, and how they end."""

import argparse
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from examples import loop
from stretto.data import LengthBuckets, pad
from stretto.models import small


def padded_batches(examples: Sequence[loop.Batch]) -> list[loop.Batch]:
    buckets = LengthBuckets([len(example["inputs"]) for example in examples], 64, shuffle=False)
    return [pad([examples[index] for index in batch]) for batch in buckets]


@torch.no_grad()
def next_element_loss(model: nn.Module, batches: Iterable[loop.Batch]) -> float:
    """The mean over every element but each sequence's first, however the sequences are batched."""
    total, count = 0.0, 0
    for batch in batches:
        predicted = int(batch["attention_mask"].sum()) - len(batch["inputs"])
        total, count = total + float(model(**batch).loss) * predicted, count + predicted
    return total / count


@torch.no_grad()
def error_rate(model: nn.Module, batches: Iterable[loop.Batch]) -> float:
    """The share of labelled sequences, images or elements whose likeliest class is wrong."""
    wrong = [(model(**batch).logits.argmax(-1).cpu() != batch["labels"])[batch["labels"] >= 0] for batch in batches]
    return float(torch.cat(wrong).float().mean())


def finish(model: small.Model, args: argparse.Namespace, results: dict[str, float]) -> dict[str, float]:
    """Save the model where `stretto.load` opens it, and print the results."""
    if loop.RANK == 0:
        model.save_pretrained(args.output / "model")
    loop.report(f"parameters: {sum(weight.numel() for weight in model.parameters()):,}")
    for name, value in results.items():
        loop.report(f"{name}: {value:.4g}")
    return results
