"""A small GPT with its own BPE vocabulary learns Shakespeare, and the engine then serves it."""

import math
from collections.abc import Sequence

import torch

import stretto
from examples import loop, text_model


def main(argv: Sequence[str] | None = None) -> None:
    parser = loop.parser(__doc__, "gpt", steps=1000, optimizer="muon", learning_rate=6e-3, weight_decay=0.1)
    text_model.add_arguments(parser)
    args = loop.parse(parser, argv)
    tokenizer, (training, validation, test) = text_model.tokenize(args)
    config = dict(model_type="gpt2", n_embd=args.width, n_head=args.width // 32, n_layer=args.layers)
    config |= dict(
        n_positions=args.context, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0, bos_token_id=None, eos_token_id=None
    )
    model = stretto.create(config, args.device, tokenizer=tokenizer)

    def batch() -> loop.Batch:
        windows = text_model.random_windows(training, args)
        return {"input_ids": windows, "labels": windows}

    @torch.no_grad()
    def bits_per_character(model: torch.nn.Module, tokens: torch.Tensor) -> float:
        """Windows overlap by one token, so each token but the first is predicted once."""
        windows = tokens.unfold(0, args.context, args.context - 1)
        nats = sum(float(model(part, labels=part).loss) * part[:, 1:].numel() for part in windows.split(64))
        return nats / math.log(2) / len(tokenizer.decode(windows[:, 1:].flatten().tolist()))

    best = loop.train(model, loop.generated(batch), lambda model: bits_per_character(model, validation), args)
    if loop.RANK == 0:
        model.save_pretrained(args.output / "model")
        with stretto.Engine(model) as engine:
            print("ROMEO:" + engine.generate("ROMEO:", temperature=0.8, seed=args.seed).text)
        print(f"bits per character: validation {best:.3f}, test {bits_per_character(model, test):.3f}")


if __name__ == "__main__":
    main()
