import math
import random
from collections.abc import Iterator, Sequence

from torch.utils.data import Sampler


class LengthBuckets(Sampler[list[int]]):
    """A `batch_sampler` whose batches hold sequences of similar length, in an order that changes with each epoch.

    A batch has at most `batch_size` sequences and, once padded, `max_tokens` tokens; give either or both.
    Lengths are sorted within pools of `pool` sequences, so that the batches themselves change between epochs too.
    With several `replicas`, each `rank` gets the same number of batches, and a few may be repeated to make it so.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        pool: int = 4096,
        rank: int = 0,
        replicas: int = 1,
    ) -> None:
        limits = [limit for limit in (batch_size, max_tokens) if limit is not None]
        if not limits or min(*limits, pool) < 1:
            raise ValueError("Give a positive batch_size or max_tokens, and a positive pool")
        if not 0 <= rank < replicas:
            raise ValueError(f"rank must be from 0 to {replicas - 1}, not {rank}")
        self.lengths = [int(length) for length in lengths]
        if max_tokens is not None and (longest := max(self.lengths, default=0)) > max_tokens:
            raise ValueError(
                f"Sequence {self.lengths.index(longest)} has {longest} tokens, but max_tokens is {max_tokens}"
            )
        self.batch_size, self.max_tokens, self.pool = batch_size, max_tokens, pool
        self.shuffle, self.seed, self.epoch, self.rank, self.replicas = shuffle, seed, 0, rank, replicas

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches())

    def __len__(self) -> int:
        return len(self._batches())

    def _batches(self) -> list[list[int]]:
        order, chance = list(range(len(self.lengths))), random.Random(f"{self.seed} {self.epoch}")
        if self.shuffle:
            chance.shuffle(order)
        batches: list[list[int]] = []
        for start in range(0, len(order), self.pool):
            batches.append([])
            for index in sorted(order[start : start + self.pool], key=self.lengths.__getitem__):
                size = len(batches[-1]) + 1
                if size > (self.batch_size or size) or size * self.lengths[index] > (self.max_tokens or math.inf):
                    batches.append([])
                batches[-1].append(index)
        if self.shuffle:
            chance.shuffle(batches)
        steps = -(-len(batches) // self.replicas)
        return [batches[(step * self.replicas + self.rank) % len(batches)] for step in range(steps)]
