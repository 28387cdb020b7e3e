"""The original encoder-decoder Transformer learns the Taylor series of expressions, and shows its attention."""

import argparse
import random
import re
from collections.abc import Sequence
from pathlib import Path

import tokenizers
import torch
from matplotlib.figure import Figure

import stretto
from examples import loop
from examples.corpora import data_path

TOKEN = r"O\(x\*\*6\)|\*\*|[a-z]+|."
LONGEST_EXPRESSION, LONGEST_SERIES = 20, 83
PAD, END = 0, 1
Pairs = Sequence[Sequence[str]]


def read(args: argparse.Namespace) -> tuple[Pairs, Pairs, Pairs]:
    """Expressions and their series, split in order as their authors did: 85% training, 10% validation and 5% test."""
    if args.quick:
        lines = [f"sin({a}*x)|{a}*x-{a}**3*x**3/6+O(x**6)" for a in random.Random(0).choices("abcdfgh", k=40)]
    else:
        lines = data_path(args).read_text(encoding="utf-8-sig").split()
    pairs = [line.split("|") for line in lines]
    pairs = [
        x
        for x in pairs
        if len(re.findall(TOKEN, x[0])) <= LONGEST_EXPRESSION and len(re.findall(TOKEN, x[1])) <= LONGEST_SERIES
    ]
    first, second = len(pairs) * 85 // 100, len(pairs) * 95 // 100
    return pairs[:first], pairs[first:second], pairs[second:]


def make_tokenizer(pairs: Pairs) -> tokenizers.Tokenizer:
    symbols = [
        "<pad>",
        "</s>",
        "<unk>",
        *sorted({token for pair in pairs for token in re.findall(TOKEN, "".join(pair))}),
    ]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: at for at, x in enumerate(symbols)}, "<unk>"))
    tokenizer.add_special_tokens(symbols[:3])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(TOKEN), "isolated")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", END)])
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return tokenizer


def exact_match(model: stretto.models.Transformer, pairs: Pairs) -> float:
    with stretto.Engine(model, max_batch_size=128, cache_tokens=128 * 192) as engine:
        results = engine.generate([expression for expression, _ in pairs], max_new_tokens=LONGEST_SERIES + 1)
    return sum(result.text == series for result, (_, series) in zip(results, pairs, strict=True)) / len(pairs)


@torch.no_grad()
def draw_attention(
    model: torch.nn.Module, source: tokenizers.Encoding, target: tokenizers.Encoding, file: Path
) -> None:
    out = model(torch.tensor([source.ids]), labels=torch.tensor([target.ids]), output_attentions=True)
    figure = Figure(figsize=(3 + len(target.ids) / 5, 2 + len(source.ids) / 5), layout="constrained")
    axes = figure.subplots()
    axes.imshow(out.cross_attentions[-1][0].mean(0).T.float().cpu(), cmap="Blues")
    axes.set_xticks(range(len(target.ids)), target.tokens, rotation=90)
    axes.set_yticks(range(len(source.ids)), source.tokens)
    axes.set(title="Cross-attention of the last layer, mean of its heads", xlabel="series", ylabel="expression")
    figure.savefig(file)


def main(argv: Sequence[str] | None = None) -> None:
    parser = loop.parser(__doc__, "taylor", steps=10000, optimizer="muon", learning_rate=3e-3, weight_decay=0.1)
    source = "by Harrison B. Prosper and Alex Judge, from github.com/hbprosper/mlinphysics"
    parser.add_argument("--data", type=Path, help=f"lines of expression|series with two terms, {source}")
    parser.add_argument("--width", type=int, default=64, help="of the model")
    parser.add_argument("--layers", type=int, default=2, help="of the encoder, and of the decoder")
    parser.add_argument("--dropout", type=float, default=0.0, help="of embeddings and of each branch's output")
    args = loop.parse(parser, argv)
    training, validation, test = read(args)
    tokenizer = make_tokenizer(training)
    config = dict(model_type="marian", d_model=args.width, max_position_embeddings=128, scale_embedding=True)
    config |= dict(pad_token_id=PAD, decoder_start_token_id=PAD, eos_token_id=END, dropout=args.dropout)
    config |= dict(activation_function="relu")
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": args.layers, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 4 * args.width}
    model = stretto.create(config, args.device, tokenizer=tokenizer)

    def examples(pairs: Pairs) -> list[dict[str, list[int]]]:
        return [
            dict(zip(("input_ids", "labels"), (x.ids for x in tokenizer.encode_batch(list(pair))), strict=True))
            for pair in pairs
        ]

    held_out = list(loop.bucketed(examples(validation), args, by="labels")(0))

    def share_wrong(model: torch.nn.Module) -> float:
        """Greedy decoding gives a series exactly if each of its tokens is the best after the right ones before it."""
        wrong = 0
        for batch in held_out:
            labels = batch["labels"]
            wrong += int(((model(**batch).logits.argmax(2).cpu() != labels) & (labels >= 0)).any(1).sum())
        return wrong / len(validation)

    wrong = loop.train(model, loop.bucketed(examples(training), args, by="labels"), share_wrong, args)
    if loop.RANK == 0:
        model.save_pretrained(args.output / "model")
        draw_attention(model, *tokenizer.encode_batch(list(validation[0])), args.output / "attention.png")
        print(f"exact match: validation {1 - wrong:.1%}, test {exact_match(model, test):.1%} of {len(test)}")


if __name__ == "__main__":
    main()
