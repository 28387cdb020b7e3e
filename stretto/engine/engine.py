"""The engine's public face."""

import contextlib
import copy
import hashlib
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import rich.console
import rich.progress
import torch

from stretto.engine.chat import Message
from stretto.engine.generation import Generation
from stretto.engine.loop import Loop
from stretto.engine.options import Options, read_generation_config, resolve_options
from stretto.engine.prompts import Prompt, PromptEncoder, split_prompts
from stretto.engine.requests import Request
from stretto.engine.runner import Runner
from stretto.engine.sizing import choose_limits
from stretto.engine.text import TextStream
from stretto.errors import GenerationError
from stretto.models.devices import DeviceLike, DtypeLike, resolve_device, resolve_dtype
from stretto.models.loading import build
from stretto.models.transformer import Transformer


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    free_pages: int
    total_pages: int
    preemptions: int
    reused_tokens: int  # prompt tokens that were found in the cache


class Engine:
    """Generates text from a hub name, a folder or a model. Any number of threads may call it, and share its batches."""

    @torch.inference_mode(False)  # the engine's buffers are written in and out of inference mode
    def __init__(
        self,
        model: str | os.PathLike[str] | Transformer,
        device: DeviceLike = None,
        dtype: DtypeLike = None,
        *,
        max_context: int | None = None,
        max_batch_size: int | None = None,
        max_step_tokens: int | None = None,
        cache_tokens: int | None = None,
        page_size: int = 64,
        cuda_graphs: bool = True,
        random_weights: bool = False,
    ) -> None:
        if isinstance(model, Transformer) and not random_weights:
            served = _placed(model, device, dtype)
        elif isinstance(model, str | os.PathLike):
            served = build(model, device, dtype, for_generation=True, random_weights=random_weights)
        else:
            wanted = "a hub name or a folder" if random_weights else "a hub name, a folder or a model from stretto.load"
            raise TypeError(f"Engine takes {wanted}, not {type(model).__name__}")
        if not served.spec.has_head:
            raise ValueError("This model has no language-model head, so it cannot generate")
        self.device, self.dtype = served.device, served.dtype
        self.limits = choose_limits(served, max_context, max_batch_size, max_step_tokens, cache_tokens, page_size)
        self._vocabulary = served.spec.vocabulary
        self._defaults, self._eos_tokens = read_generation_config(served.folder)
        self._prompts = PromptEncoder(served.folder, self._vocabulary, self.limits.context)
        self._loop = Loop(Runner(served, self.limits, self._eos_tokens, cuda_graphs), borrowed_weights=served is model)

    @property
    def model(self) -> Transformer:
        return self._loop.runner.model

    def generate(self, prompts: Prompt | Sequence[Prompt], *, progress: bool = False, **options: Any) -> Any:
        """A `Completion` for a prompt, or a list of them in order. With `n` above 1, each is a list of `n`.

        Every prompt is checked before any runs. `progress` shows a bar on stderr.
        """
        batch, is_batch = split_prompts(prompts)
        resolved = resolve_options(self._defaults, options, self._vocabulary)
        results: list[Any] = []
        failure = None
        with contextlib.ExitStack() as cancel_on_exit:
            generations = [cancel_on_exit.enter_context(each) for each in self._submit(batch, resolved, is_batch)]
            if progress:
                bar = rich.progress.track(generations, "Generating", console=rich.console.Console(stderr=True))
            for generation in bar if progress else generations:
                try:
                    results.append(generation.result())
                except GenerationError as error:
                    results.append(None)
                    failure = failure or error
        if resolved.n > 1:
            results = [results[start : start + resolved.n] for start in range(0, len(results), resolved.n)]
        if failure is not None:
            failure.results = results
            raise failure
        return results if is_batch else results[0]

    def submit(self, prompt: Prompt, **options: Any) -> Generation:
        """Queue one prompt and return at once. It advances whenever any thread waits for any result."""
        resolved = resolve_options(self._defaults, options, self._vocabulary)
        if resolved.n != 1:
            raise ValueError("submit and stream give one sequence. Use generate for n above 1")
        return self._submit([prompt], resolved, numbered=False)[0]

    def stream(self, prompt: Prompt, **options: Any) -> Generation:
        """An iterator of pieces of text, which join to exactly the text that `generate` gives."""
        self._prompts.require_tokenizer("Streaming text")
        return self.submit(prompt, **options)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """The assistant's reply to a conversation, or to each of a list of them, as `generate` gives it."""
        conversations: Any = messages
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
            return self.generate([self.chat_prompt(each, template_variables) for each in conversations], **options)
        return self.generate(self.chat_prompt(conversations, template_variables), **options)

    def chat_prompt(
        self, messages: Sequence[Message], template_variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The token ids that the checkpoint's chat template makes of a conversation, for `stream` or `submit`."""
        return self._prompts.encode_chat(messages, template_variables or {})

    def warm_up(self) -> None:
        """Compile every kernel and capture every graph now, so that no later request waits for one."""
        with self._loop.paused():
            self._loop.runner.warm_up()

    def stats(self) -> Stats:
        scheduler = self._loop.scheduler
        running, pool = len(scheduler.running), scheduler.pool
        waiting = self._loop.unfinished - running
        return Stats(running, waiting, pool.free, pool.size, scheduler.preemptions, scheduler.reused_tokens)

    def close(self) -> None:
        """Fail the unfinished requests, and give back the cache, the graphs and the engine's own weights."""
        self._loop.close()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, prompts: Sequence[Any], options: Options, numbered: bool) -> list[Generation]:
        tokenizer = self._prompts.require_tokenizer("A stop string") if options.stop else self._prompts.tokenizer
        seed = secrets.randbits(64) if options.seed is None else options.seed
        requests = []
        for index, prompt in enumerate(prompts):
            tokens = self._prompts.encode(prompt, f"Prompt {index}" if numbered else "The prompt")
            limit = min(len(tokens) + options.most_new_tokens(len(tokens)), self.limits.context)
            for sample in range(options.n):
                # A given seed means the same for a prompt in a list as alone. Without one, every prompt differs.
                key = f"{seed} {sample} {index if options.seed is None else ''}"
                request = Request(
                    list(tokens),
                    limit,
                    options,
                    seed=int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest()),
                    eos_tokens=frozenset() if options.ignore_eos else self._eos_tokens,
                    text=TextStream(tokenizer, tokens, options.stop) if tokenizer else None,
                    finish_reason="length" if limit == len(tokens) else None,
                )
                requests.append(request)
        self._loop.submit(requests)
        return [Generation(self._loop, request) for request in requests]


def _placed(model: Transformer, device: DeviceLike, dtype: DtypeLike) -> Transformer:
    """The caller's model itself or, where another device or dtype is asked for, a copy."""
    target = (model.device if device is None else resolve_device(device), resolve_dtype(dtype, model.dtype))
    return model if target == (model.device, model.dtype) else copy.deepcopy(model).to(*target)
