"""An auto-encoder squeezes an object's colours into two numbers. With no labels, quasars and galaxies move apart."""

import argparse
import csv
import gzip
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from examples import corpora, loop, measures
from stretto.models import small

SOURCE = "the Sloan Digital Sky Survey, as extracted by Harrison B. Prosper in github.com/hbprosper/Terascale"
BANDS = "ugriz"


def read_objects(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """The four colours of each object, which are differences of neighbouring bands, and whether it is a quasar."""
    if args.quick:
        is_quasar = torch.rand(200) < 0.2
        return torch.randn(200, len(BANDS) - 1) - 2 * is_quasar[:, None], is_quasar
    with gzip.open(corpora.data_path(args), "rt") as file:
        rows = list(csv.DictReader(line for line in file if not line.startswith("#")))
    magnitudes = torch.tensor([[float(row[band]) for band in BANDS] for row in rows])
    return -magnitudes.diff(), torch.tensor([row["class"] == "QSO" for row in rows])


def neighbour_accuracy(codes: Tensor, is_quasar: Tensor) -> float:
    """How well the plot separates: the share of each class whose 15 nearest others are mostly its own, averaged."""
    nearest = torch.cat([torch.cdist(part, codes).topk(16, largest=False).indices[:, 1:] for part in codes.split(1000)])
    right = (is_quasar[nearest].sum(1) > 7) == is_quasar
    return float(right[is_quasar].float().mean() + right[~is_quasar].float().mean()) / 2


def plot(codes: Tensor, is_quasar: Tensor, file: Path) -> None:
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    for name, chosen in (("galaxies", ~is_quasar), ("quasars", is_quasar)):
        axes.scatter(*codes[chosen].T.numpy(), s=3, alpha=0.5, linewidths=0, label=name)
    across, up = codes.quantile(torch.tensor([0.002, 0.998]), 0).T.tolist()
    axes.set(title="Test objects in the auto-encoder's code", xlabel="code 0", ylabel="code 1", xlim=across, ylim=up)
    axes.legend(markerscale=4)
    figure.savefig(file, dpi=120)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = loop.parser(__doc__, "quasars", steps=3000, batch_size=256, learning_rate=5e-3)
    parser.add_argument("--data", type=Path, help=f"SDSS_galaxy_colors.csv.gz, from {SOURCE}")
    args = loop.parse(parser, argv)
    colours, is_quasar = read_objects(args)
    order = torch.randperm(len(colours), generator=torch.Generator().manual_seed(0))
    test, validation, training = order.tensor_split([len(order) // 10, len(order) // 5])
    # A few failed measurements lie far out, and would otherwise be most of the loss.
    low, middle, high = colours[training].quantile(torch.tensor([0.16, 0.5, 0.84]), 0)
    colours = ((colours - middle) / ((high - low) / 2)).clamp(-5, 5)

    def batch(indices: Tensor) -> loop.Batch:
        return {"inputs": colours[indices], "labels": colours[indices]}

    size = colours.shape[1]
    config = small.Config(encoder="autoencoder", problem="regression", features=size, outputs=size, width=32, layers=2)
    model = small.Model(config)
    epochs = loop.generated(lambda: batch(loop.draw(training, args)))
    loop.train(model, epochs, lambda model: model(**batch(validation)).loss, args)
    with torch.no_grad():
        codes, error = model.code(colours[test]).cpu(), float(model(**batch(test)).loss)
    if loop.RANK == 0:
        plot(codes, is_quasar[test], args.output / "codes.png")
    results = {"test MSE": error, "balanced accuracy of neighbours": neighbour_accuracy(codes, is_quasar[test])}
    return measures.finish(model, args, results)


if __name__ == "__main__":
    main()
