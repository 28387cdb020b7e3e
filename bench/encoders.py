"""The encoding tasks through `Engine`, each reduced to a row of numbers an input, which peers can be compared by."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import stretto
from bench.harness import ON_GPU

CASE = ("task", "shape", "count", "shortest", "longest")  # the last two bound the inputs' lengths
# Of the norm of all the rows. fp16 costs about 0.001, and a random reranker's scores are only 0.01 from their mean.
MAX_ERROR = 0.005 if ON_GPU else 1e-4


def encode(engine: stretto.Engine, task: str, inputs: Sequence[Any]) -> Sequence[Any]:
    """Scores come best first, so that a near tie cannot change a row by much."""
    if task == "embed":
        return engine.embed(inputs)
    if task == "rerank":
        ranked = engine.rerank(inputs[0][0], [document for _, document in inputs])
        return [[result.score] for result in sorted(ranked, key=lambda result: result.index)]
    results = getattr(engine, task.removesuffix("_images"))(inputs)
    return [[item.score for item in result] for result in results]


def check_rows(got: Sequence[Any], expected: Sequence[Any]) -> None:
    assert [*map(len, got)] == [*map(len, expected)]
    got, expected = np.concatenate(got), np.concatenate(expected)
    assert np.linalg.norm(got - expected) <= MAX_ERROR * np.linalg.norm(expected)
