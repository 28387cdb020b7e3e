"""An LSTM learns the embedded Reber grammar, whose strings' last letter but one repeats their second, and writes it."""

import re
from collections.abc import Sequence

import torch

from examples import loop, measures
from stretto.data import pad
from stretto.engine.stepwise import generate
from stretto.models import small

LETTERS = "BTPSXVE"
# Each state's two ways on, as a letter and the next state. A walk starts at 0, and ends at 5.
GRAPH = [["T1", "P2"], ["S1", "X3"], ["T2", "V4"], ["X2", "S5"], ["P3", "V5"]]
# The same language, written apart from the graph, to judge what the model writes.
GRAMMAR = re.compile(r"B([TP])B(TS*XS|(TS*XX|P)T*V(PXT*V)*(V|PS))E\1E")


def make_string() -> str:
    inner, state = "", 0
    while state < len(GRAPH):
        letter, after = GRAPH[state][torch.randint(2, ())]
        inner, state = inner + letter, int(after)
    outer = "TP"[torch.randint(2, ())]
    return f"B{outer}B{inner}E{outer}E"


def make_batch(size: int) -> loop.Batch:
    strings = [[LETTERS.index(letter) for letter in make_string()] for _ in range(size)]
    return pad([{"inputs": tokens, "labels": tokens} for tokens in strings])


def valid_share(model: small.Model, count: int, min_p: float) -> float:
    """Sampled from "B". A string ends at its second E."""
    written = generate(model, [0], n=count, max_new_tokens=80, min_p=min_p, seed=0)
    texts = ("B" + "".join(LETTERS[token] for token in each.token_ids) for each in written)
    return sum(GRAMMAR.match(text) is not None for text in texts) / count


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = loop.parser(__doc__, "reber", steps=4000, batch_size=64, learning_rate=0.06, weight_decay=0.0)
    args = loop.parse(parser, argv)
    validation = [make_batch(8 if args.quick else 1000)]
    size = len(LETTERS)
    config = small.Config(encoder="lstm", head="next", vocabulary=size, outputs=size, width=48, memory_span=30)
    model, epochs = small.Model(config), loop.generated(lambda: make_batch(args.batch_size))
    loop.train(model, epochs, lambda model: measures.next_element_loss(model, validation), args)
    # A softmax leaves every letter some chance. min_p drops those far less likely than the likeliest.
    count = 2 if args.quick else 2000
    results = {f"valid strings at min_p={min_p}": valid_share(model, count, min_p) for min_p in (0.1, 0.0)}
    return measures.finish(model, args, results)


if __name__ == "__main__":
    main()
