"""A bidirectional LSTM tags parts of speech, beside the guess that a word has its commonest tag."""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from examples import corpora, loop, measures
from stretto.models import small

SOURCE = "github.com/UniversalDependencies/UD_English-EWT, by Silveira et al. 2014, under CC BY-SA 4.0"
TAGS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X".split()  # noqa: SIM905
UNKNOWN = 0
Sentence = list[tuple[str, int]]  # each word with its tag


def read_conllu(file: Path) -> list[Sentence]:
    """Comments, ranges of words and empty nodes are the lines that do not start with a whole number."""
    blocks = file.read_text(encoding="utf-8").strip().split("\n\n")
    rows = ([line.split("\t") for line in block.split("\n")] for block in blocks)
    return [[(row[1], TAGS.index(row[3])) for row in sentence if row[0].isdigit()] for sentence in rows]


def generate_sentences(chance: random.Random) -> list[Sentence]:
    words = [(word, len(word)) for word in corpora.WORDS]
    return [chance.choices(words, k=chance.randint(2, 8)) for _ in range(20)]


def clues(word: str) -> list[str]:
    """The word, and what gives away an unseen one: its ends and its shape, such as Xx for a name."""
    kinds = ("X" if c.isupper() else "x" if c.isalpha() else "9" if c.isdigit() else c for c in word)
    shape, word = "".join(kind for kind, _ in itertools.groupby(kinds)), word.lower()
    return [f"word {word}", f"shape {shape}", f"start {word[:2]}", *(f"end{n} {word[-n:]}" for n in (1, 2, 3, 4))]


def baseline_accuracy(training: list[Sentence], test: list[Sentence]) -> float:
    commonest = dict(pair for pair, _ in reversed(Counter(itertools.chain(*training)).most_common()))
    right = [commonest.get(word, TAGS.index("NOUN")) == tag for word, tag in itertools.chain(*test)]
    return sum(right) / len(right)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = loop.parser(__doc__, "tagger", steps=1200, learning_rate=5e-3, weight_decay=0.1)
    parser.add_argument("--data", type=Path, help=f"the folder with en_ewt-ud-dev.conllu and -test.conllu, of {SOURCE}")
    args = loop.parse(parser, argv)
    chance = random.Random(0)
    known, test = (
        generate_sentences(chance) if args.quick else read_conllu(corpora.data_path(args) / f"en_ewt-ud-{name}.conllu")
        for name in ("dev", "test")
    )
    # The development set is a tenth of the treebank, and enough to learn from in a minute.
    chance.shuffle(known)
    validation, training = known[: len(known) // 10], known[len(known) // 10 :]
    counts = Counter(clue for word, _ in itertools.chain(*training) for clue in clues(word))
    ids = {clue: index for index, clue in enumerate((clue for clue in counts if counts[clue] > 1), UNKNOWN + 1)}

    def example(sentence: Sentence) -> loop.Batch:
        inputs = [[ids.get(clue, UNKNOWN) for clue in clues(word)] for word, _ in sentence]
        return {"inputs": inputs, "labels": [tag for _, tag in sentence]}

    config = small.Config(
        encoder="lstm", bidirectional=True, head="element", vocabulary=len(ids) + 1, outputs=len(TAGS),
        dropout=0.5, input_dropout=0.5,
    )  # fmt: skip
    model, epochs = small.Model(config), loop.bucketed([example(each) for each in training], args)
    held_out, unseen = (measures.padded_batches([example(each) for each in split]) for split in (validation, test))
    loop.train(model, epochs, lambda model: measures.error_rate(model, held_out), args)
    results = {
        "test accuracy": 1 - measures.error_rate(model, unseen),
        "the commonest tag's accuracy": baseline_accuracy(training, test),
    }
    return measures.finish(model, args, results)


if __name__ == "__main__":
    main()
