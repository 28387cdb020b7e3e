"""A small BERT is pre-trained on Shakespeare, by predicting 15% of its tokens from the rest."""

from collections.abc import Sequence

import torch

import stretto
from examples import loop, text_model
from stretto.data import mask_tokens

MASK = 0


def main(argv: Sequence[str] | None = None) -> None:
    parser = loop.parser(__doc__, "masked_tokens", steps=1500, optimizer="muon", learning_rate=4e-3, weight_decay=0.1)
    text_model.add_arguments(parser)
    parser.set_defaults(context=32, batch_size=64, layers=2)
    args = loop.parse(parser, argv)
    tokenizer, (training, validation, test) = text_model.tokenize(args, "[MASK]")
    config = dict(model_type="bert", hidden_size=args.width, num_attention_heads=args.width // 32)
    config |= dict(
        num_hidden_layers=args.layers, intermediate_size=4 * args.width, max_position_embeddings=args.context
    )
    config |= dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = stretto.create(config, args.device, task="fill_mask", tokenizer=tokenizer)

    def masked(windows: torch.Tensor, generator: torch.Generator | None = None) -> loop.Batch:
        return mask_tokens({"input_ids": windows}, MASK, tokenizer.get_vocab_size(), generator=generator)

    @torch.no_grad()
    def share_wrong(model: torch.nn.Module, tokens: torch.Tensor) -> float:
        """Among the tokens that were hidden by the mask. The same ones are hidden each time."""
        batch = masked(tokens.unfold(0, args.context, args.context), torch.Generator().manual_seed(0))
        guesses = torch.cat([model(part).logits.argmax(2).cpu() for part in batch["input_ids"].split(64)])
        return float((guesses != batch["labels"])[(batch["input_ids"] == MASK) & (batch["labels"] >= 0)].float().mean())

    batches = loop.generated(lambda: masked(text_model.random_windows(training, args)))
    wrong = loop.train(model, batches, lambda model: share_wrong(model, validation), args)
    if loop.RANK == 0:
        model.save_pretrained(args.output / "model")
        with stretto.Engine(model) as engine:
            print("I am [MASK] king:", [guess.label for guess in engine.fill_mask("I am [MASK] king")])
        commonest = float((test == training.mode().values).float().mean())
        accuracy = 1 - share_wrong(model, test)
        print(f"masked accuracy: validation {1 - wrong:.1%}, test {accuracy:.1%}; the commonest token {commonest:.1%}")


if __name__ == "__main__":
    main()
