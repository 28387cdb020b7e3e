"""One prompt being generated from: what it has produced, and how far the device has got with it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from stretto.engine.grammar import Grammar, GrammarError

if TYPE_CHECKING:
    from stretto.engine.beams import BeamSearch
    from stretto.engine.options import Options
    from stretto.engine.text import TextStream
    from stretto.kernels.sampling import Result

FinishReason = Literal["stop", "length", "cancelled"]


def seed_of(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())


@dataclass(eq=False)
class Progress:
    """The record of a running request. It is dropped whole, with any results in flight, if the request is preempted."""

    seats: list[int]  # one, or one a beam
    pages: list[int]
    source_pages: list[int]  # cross-attention's keys and values
    length: int  # tokens in the sequence once the launched steps end
    computed: int  # those of them whose keys and values will then be in the cache
    published: int  # leading pages that have been offered for reuse
    search: "BeamSearch | None" = None
    decoding: bool = False  # whether its last token was drawn in its seat
    unsure: int = 0  # guesses in flight. Each right one will add to `length` and `computed`
    transcribed: int = 0  # what `length` was when the last speculative step ended

    def settle(self, guesses: int, right: int) -> None:
        self.unsure -= guesses
        self.length += right
        self.computed += right
        self.transcribed += right


@dataclass(eq=False)
class Output:
    """One of the sequences that a request gives its caller."""

    text: "TextStream | None" = None
    token_ids: list[int] = field(default_factory=list)
    samples: list["Result"] = field(default_factory=list)  # where logprobs were asked for; with a closing EOS's
    score: float | None = None
    accepted_draft_tokens: int = 0
    finish_reason: FinishReason | None = None

    def push(self, token: int) -> bool:
        """True if the token completes a stop string."""
        self.token_ids.append(token)
        return self.text is not None and self.text.push(token)

    def finish(self, reason: FinishReason) -> None:
        if self.text is not None:
            self.text.close()
        self.finish_reason = reason


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the decoder's prompt, and then, except for beams, each new token once the host has read it
    limit: int  # the most tokens it may reach
    options: "Options"
    outputs: list[Output]  # one, or a beam search's best few
    source: Sequence[int] = ()  # the encoder's input
    seed: int = 0
    eos_tokens: frozenset[int] = frozenset()
    grammar: Grammar | None = None

    prompt_length: int = field(init=False)
    speculates: bool = field(init=False)  # whether its tokens may be guessed
    page_keys: list[bytes] = field(default_factory=list)
    prompt_samples: list["Result"] = field(default_factory=list)  # for its second token and those after it
    listener: Callable[[bool], None] | None = None  # told of each token, and with True of the end
    error: BaseException | None = None
    done: bool = False  # set last: another thread reads the outputs as soon as it sees this

    def __post_init__(self) -> None:
        self.prompt_length, options = len(self.tokens), self.options
        # Each of these needs the host, or the history, to know the token before.
        self.speculates = not (self.grammar or options.needs_history) and options.forced_eos_token_id is None

    @property
    def rows(self) -> int:
        return self.options.num_beams

    @property
    def unscored(self) -> range:
        """The prompt's rows whose logits are still needed, each for the logprob of the token after it."""
        return range(len(self.prompt_samples), 0 if self.options.prompt_logprobs is None else self.prompt_length - 1)

    def cached_tokens(self, length: int) -> int:
        """Cache slots for a sequence this long. From the prompt's last token on, each beam has its own."""
        fork = self.prompt_length - 1
        return fork + (length - fork) * self.rows

    def accept(self, token: int, sample: "Result | None" = None, guessed: bool = False) -> None:
        if len(self.tokens) == self.limit:  # it ran only for its prompt's logprobs
            self.finish("length")
            return
        try:
            complete = self.grammar is not None and self.grammar.push(token)
        except GrammarError as error:
            self.fail(error.with_traceback(None))
            return
        if sample is not None:
            self.outputs[0].samples.append(sample)
        if token in self.eos_tokens:
            self.finish("length" if self.forced_token(len(self.tokens)) == token else "stop")
            return
        self.tokens.append(token)
        self.outputs[0].accepted_draft_tokens += guessed
        if self.outputs[0].push(token) or complete:
            self.finish("stop")
        elif len(self.tokens) == self.limit:
            self.finish("length")
        elif self.listener is not None:
            self.listener(False)

    def forced_token(self, position: int) -> int | None:
        if position == self.limit - 1 and self.options.forced_eos_token_id is not None and not self.options.ignore_eos:
            return self.options.forced_eos_token_id
        return self.options.forced_bos_token_id if position == 1 else None

    def finish(self, reason: FinishReason) -> None:
        for output in self.outputs:
            output.finish(output.finish_reason or reason)
        self._end()

    def fail(self, error: BaseException) -> None:
        self.error = error
        self._end()

    def _end(self) -> None:
        self.done = True
        listener, self.listener = self.listener, None
        if listener is not None:
            listener(True)
