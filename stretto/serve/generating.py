"""Completions and chat completions."""

import abc
import asyncio
import contextlib
import functools
import random
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import ASGIApp

from stretto.engine.generation import Generation, Update
from stretto.serve.choices import ChatChoice, Choice, TextChoice
from stretto.serve.errors import ApiError, blaming, check_limit
from stretto.serve.metrics import Metrics
from stretto.serve.models import Served
from stretto.serve.replies import DONE, EventStream, event, list_reply
from stretto.serve.stepper import Job
from stretto.serve.wire import ChatBody, CompletionBody, GenerationBody, Sampling

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
LEAST_TOP_P = 1e-30  # OpenAI allows 0, for the best token alone
# Going to another thread and back costs more than the work on a request within these. Past them, streams would wait.
INLINE_BODY_BYTES, INLINE_CHOICES, INLINE_LOGPROBS = 2048, 16, 256
_SAMPLING_FIELDS = tuple(Sampling.model_fields)
_IDS = random.Random()  # an id is no secret, and asking the system for one would give up the GIL

Written = TypeVar("Written")
News = Sequence[tuple[Choice, Update]]


class Exchange(abc.ABC):
    """One request, from its body to its reply. Subclasses say what differs between the two endpoints."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str
    PROMPT_FIELD: str

    def __init__(
        self, body: GenerationBody, prompt_count: int, options: dict[str, Any], model: Served, metrics: Metrics
    ) -> None:
        """`options` are the endpoint's own: `max_new_tokens`, which may be None, and those for logprobs."""
        self._request, self._prompt_count, self._model, self._metrics = body, prompt_count, model, metrics
        self._options = _sampling_options(body, model) | options
        self._prompts: list[list[int]] = []
        self._choices: list[Choice] = []
        self._heading = {
            "id": f"{self.ID_PREFIX}-{_IDS.getrandbits(128):032x}",
            "object": self.CHUNK_OBJECT if body.stream else self.OBJECT,
            "created": int(time.time()),
            "model": model.name,
        }

    async def respond(self, body_bytes: int) -> ASGIApp:
        body, model = self._request, self._model
        check_limit(self.PROMPT_FIELD, self._prompt_count, model.policy.max_prompts, "prompts")
        sequences = self._prompt_count * max(body.n, body.num_beams or 1)
        is_light = body_bytes <= INLINE_BODY_BYTES and sequences <= INLINE_CHOICES and body.response_format is None
        with contextlib.ExitStack() as resources:
            resources.enter_context(model.queueing(sequences))
            start = time.perf_counter()
            job = Job(model.stepper, self._submit() if is_light else await asyncio.to_thread(self._submit))
            resources.callback(self._close, job, start)
            if body.stream:
                return EventStream(self._stream(job), resources.pop_all())
            await job.finished()
            news = _poll(zip(self._choices, job.generations, strict=True))
            return await self._write(functools.partial(self._whole, self._usage(job)), news)

    @abc.abstractmethod
    def _tokenize(self) -> list[list[int]]: ...

    @abc.abstractmethod
    def _default_tokens(self) -> int: ...

    @abc.abstractmethod
    def _choice(self, index: int) -> Choice: ...

    @property
    def _has_logprobs(self) -> bool:
        return self._options["logprobs"] is not None

    def _submit(self) -> list[Generation]:
        """If the client leaves while a worker thread runs this, the generations are dropped, and so cancelled."""
        model, options = self._model, self._options
        with blaming(self.PROMPT_FIELD, self._request.model_fields_set):
            self._prompts = prompts = self._tokenize()
            asked = options["max_new_tokens"]
            options["max_new_tokens"] = self._within_logprobs(self._within_context(asked), asked is None)
            self._choices = [self._choice(index) for index in range(len(prompts) * options["n"])]
            generations = model.engine.submit_all(prompts if len(prompts) > 1 else prompts[0], **options)
        model.stepper.wake()
        return generations

    def _within_context(self, asked: int | None) -> int:
        """A default shrinks to what the context leaves, but a number that was asked for must fit."""
        context, lengths = self._model.engine.limits.context, [len(prompt) for prompt in self._prompts]
        if self._model.spec.encoder is not None:
            lengths = [1]  # the decoder's start token
        if asked is None:
            limits, beams = self._model.engine.limits, self._request.num_beams or 1
            unused = (limits.pages - limits.pages_for(max(map(len, self._prompts)))) * limits.page_size
            return min(
                self._default_tokens(), context - min(lengths), max(unused // beams, 1) if beams > 1 else context
            )
        if asked > (room := context - max(lengths)):
            message = f"max_tokens is {asked}, but the context of {context} tokens has room for {room} after the prompt"
            raise ApiError(400, message, "max_tokens", "context_length_exceeded")
        return asked

    def _within_logprobs(self, new_tokens: int, may_shrink: bool) -> int:
        options, prompts, limit = self._options, self._prompts, self._model.policy.max_logprobs
        if self._has_logprobs:
            each = options["n"] * (options["logprobs"] + 1)
            echoed = 0 if options.get("prompt_logprobs") is None else sum(map(len, prompts))
            if may_shrink:
                new_tokens = min(new_tokens, max((limit // each - echoed) // len(prompts), 1))
            check_limit("logprobs", (echoed + len(prompts) * new_tokens) * each, limit, "values")
        return new_tokens

    async def _write(self, write: Callable[[News], Written], news: News) -> Written:
        samples = sum(len(update.samples) + len(update.prompt_samples) for _, update in news)
        is_light = len(news) <= INLINE_CHOICES and samples * ((self._options["logprobs"] or 0) + 1) <= INLINE_LOGPROBS
        return write(news) if is_light else await asyncio.to_thread(write, news)

    def _whole(self, usage: dict[str, int], news: News) -> Response:
        choices = (choice.write(update) for choice, update in news)
        return list_reply(self._heading | {"usage": usage}, "choices", choices)

    async def _stream(self, job: Job) -> AsyncGenerator[bytes, None]:
        unfinished, has_written = dict(zip(self._choices, job.generations, strict=True)), False
        with_usage = (asked := self._request.stream_options) is not None and asked.include_usage
        heading = self._heading | ({"usage": None} if with_usage else {})

        def chunks(news: News) -> bytes:
            return b"".join([event(heading | {"choices": [choice.write(update)]}) for choice, update in news])

        while unfinished:
            await job.updated(unfinished.values(), rest=has_written)
            if not (news := _poll(unfinished.items())):
                continue
            write, has_written = await self._write(chunks, news), True
            for choice, update in news:
                if update.finish_reason is not None:
                    del unfinished[choice]
            if not unfinished:  # each write is a call to the system, so the last one carries the whole ending
                write += event(heading | {"choices": [], "usage": self._usage(job)}) + DONE if with_usage else DONE
            yield write

    def _usage(self, job: Job) -> dict[str, int]:
        read, written = sum(map(len, self._prompts)), sum(len(generation.token_ids) for generation in job.generations)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _close(self, job: Job, start: float) -> None:
        usage, name = self._usage(job), self._model.name
        self._metrics.prompt_tokens.labels(name).inc(usage["prompt_tokens"])
        self._metrics.generated_tokens.labels(name).inc(usage["completion_tokens"])
        if job.first_token_time is not None and usage["completion_tokens"]:
            self._metrics.first_token_seconds.labels(name).observe(job.first_token_time - start)
        job.close()


class Completions(Exchange):
    ID_PREFIX, OBJECT, CHUNK_OBJECT, PROMPT_FIELD = "cmpl", "text_completion", "text_completion", "prompt"

    def __init__(self, body: CompletionBody, model: Served, metrics: Metrics) -> None:
        is_list = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
        self._body, self._is_list = body, is_list
        self._given: list[Any] = list(body.prompt) if is_list else [body.prompt]
        options = {"max_new_tokens": body.max_tokens, "logprobs": body.logprobs}
        options["prompt_logprobs"] = body.logprobs if body.echo else None
        super().__init__(body, len(self._given), options, model, metrics)

    def _tokenize(self) -> list[list[int]]:
        if self._body.prompt == []:
            raise ValueError("The prompt is empty")
        tokens = self._model.engine.tokenize(self._body.prompt)
        return tokens if self._is_list else [tokens]

    def _default_tokens(self) -> int:
        return max(DEFAULT_COMPLETION_TOKENS, self._body.min_new_tokens or 0)

    def _choice(self, index: int) -> Choice:
        body, tokenizer = self._body, self._model.engine.tokenizer
        echoed, prompt = (self._given[index // body.n], self._prompts[index // body.n]) if body.echo else ("", [])
        if not isinstance(echoed, str):
            echoed = tokenizer.backend.decode(prompt, skip_special_tokens=False) if tokenizer else ""
        return TextChoice(index, self._model.spelling, self._has_logprobs, body.return_token_ids, echoed, prompt)


class Chat(Exchange):
    ID_PREFIX, OBJECT, CHUNK_OBJECT, PROMPT_FIELD = "chatcmpl", "chat.completion", "chat.completion.chunk", "messages"

    def __init__(self, body: ChatBody, model: Served, metrics: Metrics) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        check_limit("messages", len(body.messages), model.engine.limits.context, "messages")  # each takes a token
        self._body = body
        most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        options = {"max_new_tokens": most, "logprobs": body.top_logprobs if body.logprobs else None}
        super().__init__(body, 1, options, model, metrics)

    def _tokenize(self) -> list[list[int]]:
        messages = [message.model_dump(exclude_none=True) for message in self._body.messages]
        for message in messages:
            if message["role"] == "developer":
                message["role"] = "system"
        engine = self._model.engine
        return [engine.tokenize(engine.chat_prompt(messages, self._body.chat_template_kwargs))]

    def _default_tokens(self) -> int:
        return self._model.engine.limits.context

    def _choice(self, index: int) -> Choice:
        body = self._body
        return ChatChoice(index, self._model.spelling, self._has_logprobs, body.return_token_ids, body.stream)


def _poll(pairs: Iterable[tuple[Choice, Generation]]) -> News:
    return [(choice, update) for choice, each in pairs if (update := each.poll()) is not None and choice.shows(update)]


def _sampling_options(body: GenerationBody, model: Served) -> dict[str, Any]:
    policy, beams = model.policy, body.num_beams or 1
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    check_limit("n", body.n, policy.max_n, "choices")
    check_limit("num_beams", beams, policy.max_beams, "beams")
    check_limit("stop", len(stops), policy.max_stops, "strings")
    check_limit("stop", max(map(len, stops), default=0), policy.max_stop_length, "characters")
    options = {name: getattr(body, name) for name in _SAMPLING_FIELDS} | {"stop": stops or None}
    if body.top_p == 0:
        options["top_p"] = LEAST_TOP_P
    # OpenAI's API samples unless it is told not to. A translator or a summariser keeps its checkpoint's decoding.
    if body.temperature is None and (beams > 1 or model.spec.encoder is None):
        options["do_sample"] = beams == 1
    return options
