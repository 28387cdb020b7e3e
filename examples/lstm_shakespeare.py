"""An LSTM language model of Shakespeare's characters, which then writes some of its own."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from examples import corpora, loop, measures
from stretto.engine.stepwise import generate
from stretto.models import small

WINDOW = 128


def config(vocabulary: int) -> small.Config:
    return small.Config(
        encoder="lstm", head="next", vocabulary=vocabulary, outputs=vocabulary, embedding_width=64, width=256, layers=2
    )


@torch.no_grad()
def bits_per_character(model: torch.nn.Module, tokens: Tensor) -> float:
    """The text is read in long pieces that overlap by one, so that every character but the first is predicted once."""
    pieces = [tokens[start : start + 2049] for start in range(0, len(tokens) - 1, 2048)]
    batches = measures.padded_batches([{"inputs": piece, "labels": piece} for piece in pieces])
    return measures.next_element_loss(model, batches) / math.log(2)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = loop.parser(__doc__, "lstm_shakespeare", steps=1200, learning_rate=8e-3, weight_decay=0.1, autocast=True)
    corpora.add_shakespeare(parser)
    args = loop.parse(parser, argv)
    texts = corpora.shakespeare(args)
    alphabet = sorted(set("".join(texts)))
    ids = {character: index for index, character in enumerate(alphabet)}
    training, validation, test = (torch.tensor([ids[character] for character in text]) for text in texts)

    def make_batch() -> loop.Batch:
        tokens = loop.draw(training.unfold(0, WINDOW, 1), args)
        return {"inputs": tokens, "labels": tokens}

    model = small.Model(config(len(alphabet)))
    loop.train(model, loop.generated(make_batch), lambda model: bits_per_character(model, validation), args)
    written = generate(model, validation[:40], max_new_tokens=20 if args.quick else 400, temperature=0.8, seed=0)
    loop.report(texts[1][:40] + "".join(alphabet[token] for token in written.token_ids))
    return measures.finish(model, args, {"test bits per character": bits_per_character(model, test)})


if __name__ == "__main__":
    main()
