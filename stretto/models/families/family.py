from collections.abc import Callable, Iterable
from dataclasses import dataclass

from stretto.errors import CheckpointError
from stretto.models.config import Config
from stretto.models.spec import Spec
from stretto.models.weights import Weight

HEAD = "lm_head.weight"


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that is particular to one kind of checkpoint."""

    read_spec: Callable[[Config], Spec]
    weight_table: Callable[[Spec], Iterable[Weight]]  # every parameter but the token table and the head
    embedding: str  # the token table's name
    prefix: str  # starts the names of the body's tensors, in some checkpoints
    strays: str  # a regular expression for stored tensors that mean nothing
    body_class: str  # transformers' names, as they appear under "architectures"
    generating_class: str

    def weights(self, spec: Spec) -> list[Weight]:
        head = [Weight("head", HEAD)] if spec.has_head and not spec.tied_head else []
        return [Weight("token_table", self.embedding), *self.weight_table(spec), *head]

    def has_head(self, config: Config, default: bool) -> bool:
        classes = config.items("architectures")
        if classes and self.generating_class not in classes and self.body_class not in classes:
            known = f"{self.generating_class} and {self.body_class}"
            raise CheckpointError(
                f"Unknown architecture {classes[0]!r}. For this model type Stretto implements {known}"
            )
        return self.generating_class in classes if classes else default
