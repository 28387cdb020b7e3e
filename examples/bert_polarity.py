"""A pre-trained BERT gets a new head and is fine-tuned to tell positive sentences from negative ones."""

from collections.abc import Sequence

import torch

import stretto
from examples import corpora, loop
from stretto.data import train_bpe

LABELS = ["negative", "positive"]
TINY = dict(model_type="bert", hidden_size=32, num_attention_heads=2, num_hidden_layers=1, intermediate_size=64)


def main(argv: Sequence[str] | None = None) -> None:
    parser = loop.parser(__doc__, "bert_polarity", steps=534, learning_rate=1e-4, validations=4)
    corpora.add_polarity(parser)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    parser.add_argument("--frozen", action="store_true", help="train only the head")
    args = loop.parse(parser, argv)
    training, validation, test = corpora.polarity(args)
    if args.quick:
        tokenizer = train_bpe([text for text, _ in training], 300)
        model = stretto.create(TINY, args.device, labels=LABELS, tokenizer=tokenizer)
    else:
        model = stretto.load(args.model, args.device, task="classify", labels=LABELS)
    if args.frozen:
        model.freeze_body()
    with stretto.Engine(model) as engine:
        encode = engine.tokenizer.encode
    examples, held_out = (
        [{"input_ids": encode(text), "labels": label} for text, label in x] for x in (training, validation)
    )

    def share_wrong(model: torch.nn.Module) -> float:
        batches = loop.bucketed(held_out, args)(0)
        return sum(int((model(**x).logits.argmax(1).cpu() != x["labels"]).sum()) for x in batches) / len(held_out)

    wrong = loop.train(model, loop.bucketed(examples, args), share_wrong, args)
    if loop.RANK == 0:
        model.save_pretrained(args.output / "model")
        with stretto.Engine(args.output / "model", args.device) as engine:
            predictions = engine.classify([text for text, _ in test])
        right = sum(best.label == LABELS[label] for (best, _), (_, label) in zip(predictions, test, strict=True))
        print(f"accuracy: validation {1 - wrong:.1%}, test {right / len(test):.1%} of {len(test)}")


if __name__ == "__main__":
    main()
