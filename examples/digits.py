"""A conv-pool classifier of 8x8 handwritten digits: E. Alpaydin and C. Kaynak's, which come with scikit-learn."""

from collections.abc import Sequence

import torch
from sklearn.datasets import load_digits

from examples import loop, measures
from stretto.models import small


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    args = loop.parse(loop.parser(__doc__, "digits", steps=1000, learning_rate=5e-3), argv)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 8 - 1).float(), torch.tensor(digits.target)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    test, validation, training = order.tensor_split([len(order) // 5, len(order) * 2 // 5])

    def batch(indices: torch.Tensor) -> loop.Batch:
        return {"inputs": images[indices], "labels": labels[indices]}

    model = small.Model(small.Config(encoder="conv_pool_2d", features=1, outputs=10, width=64, layers=3, dropout=0.2))
    epochs = loop.generated(lambda: batch(loop.draw(training, args)))
    loop.train(model, epochs, lambda model: measures.error_rate(model, [batch(validation)]), args)
    return measures.finish(model, args, {"test accuracy": 1 - measures.error_rate(model, [batch(test)])})


if __name__ == "__main__":
    main()
