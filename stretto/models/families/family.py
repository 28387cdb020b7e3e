"""What a family file provides, and the helpers that its weight table is written with."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.errors import CheckpointError
from stretto.models.config import Config
from stretto.models.spec import HeadSpec, Spec, Task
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
    outside_body: str = r"(lm_head|classifier|score)\..*"  # the names that never have the prefix
    strays: str  # a regular expression for tensors that mean nothing where the table does not ask for them

    def canonical_name(self, stored: str) -> str:
        """Old checkpoints call a norm's weight and bias gamma and beta."""
        return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", stored.removeprefix(self.prefix)))

    def saved_names(self, weight: Weight, spec: Spec) -> list[str]:
        """A head's bias is written under each of its names, since transformers ties one to another. A matrix is not."""
        names = (weight.theirs, *weight.aliases) if weight.ours == "head.bias" else (weight.theirs,)
        prefix = "" if spec.task in (None, Task.POOLING) else self.prefix
        return [name if re.fullmatch(self.outside_body, name) else prefix + name for name in names]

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


def read_classes(config: Config, task: Task, **rest: Any) -> HeadSpec:
    names = config.section("id2label").values
    count = len(names) or config.size("num_labels", 2)
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    problem = config.text("problem_type", "").replace("single_label_classification", "")
    return HeadSpec(task=task, labels=labels, problem=problem, **rest)


def decoder_tasks(name: str, generating: str) -> dict[str, Task | None]:
    return {
        f"{name}Model": None,
        generating: Task.NEXT_TOKEN,
        f"{name}ForSequenceClassification": Task.SEQUENCE_CLASS,
        f"{name}ForTokenClassification": Task.TOKEN_CLASS,
    }


def read_decoder_head(config: Config, task: Task | None, tied: bool) -> HeadSpec | None:
    if task is Task.TOKEN_CLASS:
        return read_classes(config, task, bias=True, dropout=config.rate("classifier_dropout", 0.1))
    if task is Task.SEQUENCE_CLASS:
        return read_classes(config, task)
    return HeadSpec(task=task, tied=config.flag("tie_word_embeddings", tied)) if task else None
