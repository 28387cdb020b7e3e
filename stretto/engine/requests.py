"""One sequence being generated: its tokens and text so far, and how far the device has got with it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from stretto.engine.options import Options
    from stretto.engine.text import TextStream
    from stretto.kernels.sampling import Result

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(eq=False)
class Progress:
    """The scheduler's record of a running request. It is dropped whole when the request is preempted."""

    seat: int
    pages: list[int]
    computed: int  # tokens whose keys and values are in the cache, or will be once the launched steps end
    published: int  # leading pages that have been offered for reuse


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then each new token once the host has read it
    limit: int  # the most tokens it may reach
    options: "Options"
    seed: int = 0
    eos_tokens: frozenset[int] = frozenset()
    text: "TextStream | None" = None

    prompt_length: int = field(init=False)
    unread: int = 0  # tokens that launched steps sample, and that the host has not yet read
    page_keys: list[bytes] = field(default_factory=list)
    samples: list["Result"] = field(default_factory=list)  # kept only where logprobs were asked for
    finish_reason: FinishReason | None = None
    error: BaseException | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def accept(self, token: int, sample: "Result | None" = None) -> None:
        if token in self.eos_tokens:
            self.finish("stop")
            return
        self.tokens.append(token)
        if sample is not None:
            self.samples.append(sample)
        if self.text is not None and self.text.push(token):
            self.finish("stop")
        elif len(self.tokens) >= self.limit:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if self.text is not None:
            self.text.close()
        self.finish_reason = reason  # last: another thread reads the result as soon as it sees this
