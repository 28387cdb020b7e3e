"""A GRU forecasts tomorrow's prices of four generated assets, beside the guess that they stay as they are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from examples import loop, measures
from stretto.models import small

ASSETS, WINDOW, NOISE = 4, 64, 0.01


def generate_prices(days: int) -> Tensor:
    """[days, ASSETS]. Each asset follows another's move of two days before, and all share a cycle of 20 days.

    Real prices are far less predictable than these.
    """
    cycle = torch.sin(torch.arange(days) * torch.pi / 10)[:, None] * torch.linspace(-0.6, 0.6, ASSETS)
    moves = NOISE * (cycle + torch.randn(days, ASSETS, generator=torch.Generator().manual_seed(0)))
    for day in range(2, days):
        moves[day] += 0.5 * moves[day - 2].roll(1)
    return 100 * moves.cumsum(0).exp()


@torch.no_grad()
def forecast_error(model: torch.nn.Module, returns: Tensor) -> float:
    return float(model(returns[None], labels=returns[None]).loss.sqrt())


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    args = loop.parse(loop.parser(__doc__, "forecast", steps=400, learning_rate=1e-2, weight_decay=0.1), argv)
    # Prices wander without bound, so the model reads and predicts the daily change of their logarithm, in percent.
    returns = 100 * generate_prices(200 if args.quick else 20_000).log().diff(dim=0)
    training, validation, test = returns.tensor_split([len(returns) * 8 // 10, len(returns) * 9 // 10])  # in time order

    def make_batch() -> loop.Batch:
        windows = loop.draw(training.unfold(0, WINDOW, 1).mT, args)
        return {"inputs": windows, "labels": windows}

    config = small.Config(encoder="gru", head="next", problem="regression", features=ASSETS, outputs=ASSETS, width=32)
    model = small.Model(config)
    loop.train(model, loop.generated(make_batch), lambda model: forecast_error(model, validation), args)
    results = {
        "test RMSE, in percent of the price": forecast_error(model, test),
        "the last value's RMSE": float(test[1:].square().mean().sqrt()),
        "the noise, which nothing can predict": 100 * NOISE,
    }
    return measures.finish(model, args, results)


if __name__ == "__main__":
    main()
