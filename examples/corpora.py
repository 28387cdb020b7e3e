"""The texts that several examples share. Each reader generates a stand-in for --quick."""

import argparse
import random
from pathlib import Path

WORDS = ["the", "king", "speaks", "of", "a", "good", "bad", "play", "and", "then", "he", "leaves"]


def data_path(args: argparse.Namespace) -> Path:
    if args.data is None or not args.data.exists():
        raise SystemExit("Give --data an existing path (--help says where to get the data), or pass --quick")
    return Path(args.data)


def add_shakespeare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, help="data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn")


def shakespeare(args: argparse.Namespace) -> tuple[str, str, str]:
    """The first 90% for training, the next 5% for validation and the last 5% for the test."""
    if args.quick:
        text = " ".join(random.Random(0).choices(WORDS, k=8000))
    else:
        text = data_path(args).read_text(encoding="utf-8-sig")
    first, second = len(text) * 90 // 100, len(text) * 95 // 100
    return text[:first], text[first:second], text[second:]


def add_polarity(parser: argparse.ArgumentParser) -> None:
    source = "sentence polarity dataset v1.0, by Bo Pang and Lillian Lee: cs.cornell.edu/people/pabo/movie-review-data"
    parser.add_argument("--data", type=Path, help=f"the folder with rt-polarity.neg and .pos, from the {source}")


def polarity(args: argparse.Namespace) -> tuple[list[tuple[str, int]], ...]:
    """Sentences with 0 for negative and 1 for positive, in one fixed random split: 80% training, 10% and 10%."""
    chance = random.Random(0)
    if args.quick:
        sentences = [chance.choices(WORDS, k=chance.randint(5, 12)) for _ in range(80)]
        labelled = [(" ".join(words), int("good" in words)) for words in sentences]
    else:
        files = [data_path(args) / f"rt-polarity.{name}" for name in ("neg", "pos")]
        lines = [file.read_text(encoding="latin-1").split("\n") for file in files]  # the files hold other line breaks
        labelled = [(line.strip(), label) for label in (0, 1) for line in lines[label] if line.strip()]
    chance.shuffle(labelled)
    tenth = len(labelled) // 10
    return labelled[2 * tenth :], labelled[tenth : 2 * tenth], labelled[:tenth]
