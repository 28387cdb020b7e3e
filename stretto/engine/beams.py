"""The host's half of a beam search: which sequences have ended, and when to stop. The rules are transformers'.

Which beams go on never depends on this, so the device chooses them by itself and the host may run a step behind.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from stretto.engine.requests import FinishReason, Request
from stretto.kernels.sampling import BeamResult


class Path(NamedTuple):
    """A beam's tokens, as a list linked backwards, which a step extends without copying."""

    token: int
    before: "Path | None"


class Hypothesis(NamedTuple):
    score: float
    path: Path | None
    finish_reason: FinishReason


class BeamSearch:
    def __init__(self, beams: int) -> None:
        self._paths: list[Path | None] = [None] * beams
        self._ended: list[Hypothesis] = []  # best first
        self._steps = 0

    def accept(self, request: Request, rows: Sequence[BeamResult]) -> None:
        """Take one step's results, and finish the request if the search is over."""
        self._steps += 1
        options, most_steps = request.options, request.limit - request.prompt_length
        last = self._steps == most_steps
        forced = request.forced_token(request.prompt_length + self._steps - 1)
        for row in rows:
            ends, before = row.best_token in request.eos_tokens, self._paths[row.best_parent]
            if (ends or last) and row.best_score > -math.inf:
                score = row.best_score / self._steps**options.length_penalty
                reason: FinishReason = "stop" if ends and forced is None else "length"
                self._ended.append(Hypothesis(score, before if ends else Path(row.best_token, before), reason))
        self._ended = sorted(self._ended, key=lambda hypothesis: -hypothesis.score)[: len(rows)]
        self._paths = [Path(row.token, self._paths[row.parent]) for row in rows]

        longest = most_steps if options.early_stopping == "never" and options.length_penalty > 0 else self._steps
        hope, full = rows[0].score / longest**options.length_penalty, len(self._ended) == len(rows)
        if last or hope == -math.inf or (full and (options.early_stopping is True or hope <= self._ended[-1].score)):
            self._finish(request)

    def _finish(self, request: Request) -> None:
        missing = Hypothesis(-math.inf, None, "length")  # bans can leave fewer sequences than were asked for
        for rank, output in enumerate(request.outputs):
            output.score, path, output.finish_reason = self._ended[rank] if rank < len(self._ended) else missing
            backwards = []
            while path is not None:
                backwards.append(path.token)
                path = path.before
            for token in reversed(backwards):
                output.push(token)
        request.finish("length")
