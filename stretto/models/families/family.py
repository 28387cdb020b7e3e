"""What a family file provides, and the helpers that its weight table is written with."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stretto.errors import CheckpointError
from stretto.models.config import Config
from stretto.models.spec import Spec, Task
from stretto.models.weights import Weight


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that is particular to one kind of checkpoint."""

    read_spec: Callable[[Config, Task | None], Spec]
    weight_table: Callable[[Spec], Iterable[Weight]]  # all but the token table and a matrix that predicts tokens
    tasks: Mapping[str, Task | None]  # by transformers' class names, as they appear under "architectures"
    prefix: str  # starts the names of the body's tensors, in some checkpoints
    token_tables: tuple[str, ...] = ()  # the names that the token table may be stored under
    output_matrix: str = "lm_head.weight"
    strays: str  # a regular expression for tensors that mean nothing where the table does not ask for them

    def canonical_name(self, stored: str) -> str:
        """Old checkpoints call a norm's weight and bias gamma and beta."""
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", stored.removeprefix(self.prefix)))

    def task_of(self, config: Config, generates_by_default: bool) -> Task | None:
        classes = config.items("architectures")
        if not classes:
            return Task.NEXT_TOKEN if generates_by_default and Task.NEXT_TOKEN in self.tasks.values() else None
        if str(classes[0]) not in self.tasks:
            known = ", ".join(self.tasks)
            raise CheckpointError(
                f"Unknown architecture {classes[0]!r}. For this model type Stretto implements {known}"
            )
        return self.tasks[classes[0]]

    def weights(self, spec: Spec) -> list[Weight]:
        table = list(self.weight_table(spec))
        own_matrix = spec.head and spec.task in (Task.NEXT_TOKEN, Task.MASKED_TOKEN) and not spec.head.tied
        if own_matrix:
            table.append(Weight("head.weight", self.output_matrix))
        if self.token_tables:
            aliases = self.token_tables[1:] if own_matrix else (*self.token_tables[1:], self.output_matrix)
            table.append(Weight("token_table", self.token_tables[0], aliases=aliases))
        return table


def module(ours: str, theirs: str, bias: bool = True, rows: slice = slice(None)) -> Iterator[Weight]:
    """The weight and bias of a projection or a norm."""
    for kind in ("weight", "bias") if bias else ("weight",):
        yield Weight(f"{ours}.{kind}", f"{theirs}.{kind}", rows)


def blocks(
    ours: str, theirs: str, count: int, names: Mapping[str, str | Sequence[str]], rows: int, bias: bool
) -> Iterator[Weight]:
    """The modules of `count` blocks, with the index at `theirs`' braces. Several names stack, `rows` each, into one."""
    for index in range(count):
        for name, stored in names.items():
            parts = [stored] if isinstance(stored, str) else stored
            for at, part in enumerate(parts):
                span = slice(at * rows, (at + 1) * rows) if len(parts) > 1 else slice(None)
                yield from module(f"{ours}.blocks.{index}.{name}", f"{theirs.format(index)}.{part}", bias, span)
