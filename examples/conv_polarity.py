"""A conv-pool classifier of film reviews' sentences, which learns its word vectors from nothing."""

from collections import Counter
from collections.abc import Sequence

from examples import corpora, loop, measures
from stretto.models import small

UNKNOWN = 0


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = loop.parser(__doc__, "conv_polarity", steps=1000, batch_size=50, learning_rate=2e-3)
    corpora.add_polarity(parser)
    args = loop.parse(parser, argv)
    splits = corpora.polarity(args)
    counts = Counter(word for sentence, _ in splits[0] for word in sentence.split())
    ids = {word: index for index, word in enumerate((word for word in counts if counts[word] > 1), UNKNOWN + 1)}
    training, validation, test = (
        [{"inputs": [ids.get(word, UNKNOWN) for word in text.split()], "labels": label} for text, label in split]
        for split in splits
    )

    config = small.Config(encoder="conv_pool", vocabulary=len(ids) + 1, outputs=2, dropout=0.5, input_dropout=0.5)
    model, held_out = small.Model(config), measures.padded_batches(validation)
    loop.train(model, loop.bucketed(training, args), lambda model: measures.error_rate(model, held_out), args)
    return measures.finish(
        model, args, {"test accuracy": 1 - measures.error_rate(model, measures.padded_batches(test))}
    )


if __name__ == "__main__":
    main()
