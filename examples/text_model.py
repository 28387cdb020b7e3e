"""What the GPT and the masked-token examples share: Shakespeare as windows of BPE tokens."""

import argparse

import tokenizers
import torch
from torch import Tensor

from examples import corpora, loop
from stretto.data import train_bpe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    corpora.add_shakespeare(parser)
    parser.add_argument("--vocabulary", type=int, default=512, help="BPE tokens")
    parser.add_argument("--context", type=int, default=64, help="tokens in a window")
    parser.add_argument("--width", type=int, default=128, help="of the model, with heads of 32")
    parser.add_argument("--layers", type=int, default=3, help="of the model")


def tokenize(args: argparse.Namespace, *special_tokens: str) -> tuple[tokenizers.Tokenizer, list[Tensor]]:
    """A tokenizer trained on the training text, and the tokens of the training, validation and test texts."""
    texts = corpora.shakespeare(args)
    tokenizer = train_bpe(texts[:1], args.vocabulary, special_tokens)
    return tokenizer, [torch.tensor(tokenizer.encode(text).ids) for text in texts]


def random_windows(tokens: Tensor, args: argparse.Namespace) -> Tensor:
    return loop.draw(tokens.unfold(0, args.context, 1), args)
