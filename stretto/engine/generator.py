"""Turns prompts and options into requests, and hands them to the loop."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from stretto.engine.generation import Generation
from stretto.engine.grammar import GrammarCompiler
from stretto.engine.limits import Limits
from stretto.engine.loop import Loop
from stretto.engine.options import Options, check_number, read_generation_config, resolve_options
from stretto.engine.prompts import PromptEncoder, require_tokenizer
from stretto.engine.requests import Output, Request, seed_of
from stretto.engine.runner import Runner
from stretto.engine.speculation.drafts import Guessing
from stretto.engine.text import TextStream, Tokenizer
from stretto.models.transformer import Transformer


class Generator:
    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer | None,
        limits: Limits,
        use_graphs: bool,
        borrowed: bool,
        guessing: Guessing | None,
    ) -> None:
        self.limits, self._tokenizer, self._vocabulary = limits, tokenizer, model.spec.vocabulary
        self._defaults, self._eos_tokens = read_generation_config(model.files, model.config)
        self._start_token = model.spec.start_token
        if self._start_token is not None and self._defaults.get("decoder_start_token_id") is not None:
            self._start_token = check_number(
                "decoder_start_token_id", self._defaults["decoder_start_token_id"], int, 0, self._vocabulary - 1
            )
        self.prompts = PromptEncoder(
            model.files, tokenizer, self._vocabulary, limits.context, model.encoder is not None
        )
        self.loop = Loop(Runner(model, limits, self._eos_tokens, use_graphs, guessing), borrowed_weights=borrowed)

    def resolve(self, given: Mapping[str, Any]) -> Options:
        options = resolve_options(self._defaults, given, self._vocabulary)
        if options.num_beams > self.limits.batch_size:
            raise ValueError(f"num_beams ({options.num_beams}) exceeds max_batch_size ({self.limits.batch_size})")
        if options.stop:
            require_tokenizer(self._tokenizer, "A stop string")
        if options.prompt_logprobs is not None and self._start_token is not None:
            raise ValueError("An encoder-decoder does not predict its prompt, so it has no prompt_logprobs")
        if options.truncate and self._start_token is None:
            raise ValueError("truncate cuts an encoder-decoder's source. A prompt to be continued is never cut")
        return options

    def submit(self, prompts: Sequence[Any], options: Options, numbered: bool) -> list[Generation]:
        """`options.n` generations for each prompt. Nothing is submitted unless every prompt is sound."""
        seed = secrets.randbits(64) if options.seed is None else options.seed
        samples, outputs = (1, options.n) if options.num_beams > 1 else (options.n, 1)
        requests, tokenizer = [], self._tokenizer
        grammar = self._grammars.compile(options.response_format) if options.response_format else None
        for index, tokens in enumerate(self.prompts.encode_all(prompts, numbered, options.truncate)):
            source, tokens = ([], tokens) if self._start_token is None else (tokens, [self._start_token])
            limit = self._limit(len(tokens), len(source), options)
            for sample in range(samples):
                # A given seed means the same for a prompt in a list as alone. Without one, every prompt differs.
                key = f"{seed} {sample} {index if options.seed is None else ''}"
                request = Request(
                    list(tokens),
                    limit,
                    options,
                    [
                        Output(TextStream(tokenizer, tokens, options.stop) if tokenizer else None)
                        for _ in range(outputs)
                    ],
                    source,
                    seed=seed_of(key),
                    eos_tokens=frozenset() if options.ignore_eos else self._eos_tokens,
                    grammar=grammar and grammar.copy(),
                )
                if limit == len(tokens) and not request.unscored:
                    request.finish("length")
                requests.append(request)
        generations = [Generation(self.loop, request, output) for request in requests for output in request.outputs]
        self.loop.submit(requests)  # last, so that an interrupt leaves no request that nothing can cancel
        return generations

    @functools.cached_property
    def _grammars(self) -> GrammarCompiler:
        tokenizer = require_tokenizer(self._tokenizer, "response_format")
        return GrammarCompiler(tokenizer, self._vocabulary, self._eos_tokens)

    def _limit(self, prompt_length: int, source_length: int, options: Options) -> int:
        """The most tokens that a sequence may reach: what was asked for, as far as the context allows."""
        limits = self.limits
        room = (limits.pages - limits.pages_for(source_length)) * limits.page_size - (prompt_length - 1)
        new_tokens = min(options.most_new_tokens(prompt_length), limits.context - prompt_length)
        if room < new_tokens * options.num_beams:  # only beams can need more than one context
            raise ValueError(
                f"The KV cache has room for {room // options.num_beams} new tokens in each of "
                f"{options.num_beams} beams, not {new_tokens}. Lower max_new_tokens, or raise cache_tokens"
            )
        return prompt_length + new_tokens
