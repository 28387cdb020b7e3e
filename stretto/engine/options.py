"""Generation options: the caller's, laid over the checkpoint's generation config, and checked."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from stretto.engine.grammar import schema_of
from stretto.errors import CheckpointError
from stretto.kernels.sampling import MAX_BEAMS, MAX_TOP_LOGPROBS
from stretto.models.checkpoint import Files

DEFAULT_MAX_NEW_TOKENS = 256
MAX_SAMPLES = 4096

# transformers' settings that change the result and that Stretto does not implement, with the values that are off.
_UNIMPLEMENTED: dict[str, object] = {
    "num_beam_groups": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "penalty_alpha": 0.0,
    "guidance_scale": 1.0,
    "token_healing": False,
    **dict.fromkeys(["bad_words_ids", "force_words_ids", "begin_suppress_tokens", "sequence_bias"], ()),
    **dict.fromkeys(["exponential_decay_length_penalty", "top_h", "dola_layers", "watermarking_config"], ()),
}
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (int, 0, math.inf),
    "max_length": (int, 1, math.inf),
    "min_new_tokens": (int, 0, math.inf),
    "min_length": (int, 0, math.inf),
    "temperature": (float, 0, 1e6),
    "top_k": (int, 0, math.inf),
    "top_p": (float, 1e-30, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 1e-6, 1e6),
    "presence_penalty": (float, -1e6, 1e6),
    "frequency_penalty": (float, -1e6, 1e6),
    "seed": (int, -math.inf, math.inf),
    "num_beams": (int, 1, MAX_BEAMS),
    "length_penalty": (float, -50, 50),
    "no_repeat_ngram_size": (int, 0, math.inf),
    "n": (int, 1, MAX_SAMPLES),
    "logprobs": (int, 0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (int, 0, MAX_TOP_LOGPROBS),
}
# Options that could forbid what a grammar demands, or demand what it forbids, with the values that are off.
_AGAINST_GRAMMARS: dict[str, object] = {
    **dict.fromkeys(["min_new_tokens", "min_length", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"]),
    "ignore_eos": False,
    "num_beams": 1,
}


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = None
    max_length: int | None = None  # prompt included; counts only where max_new_tokens is not set
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    truncate: bool = False  # an encoder-decoder's source
    seed: int | None = None
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    response_format: str | None = None  # as a JSON schema
    no_repeat_ngram_size: int = 0
    forced_bos_token_id: int | None = None  # follows a prompt of one token, such as a decoder's start
    forced_eos_token_id: int | None = None  # takes the last place that the length limit leaves
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    @property
    def needs_history(self) -> bool:
        return self.num_beams > 1 or self.no_repeat_ngram_size > 0

    def most_new_tokens(self, prompt_length: int) -> int:
        if self.max_new_tokens is not None:
            return self.max_new_tokens
        if self.max_length is None:
            return max(DEFAULT_MAX_NEW_TOKENS, self.fewest_new_tokens(prompt_length))
        if prompt_length >= self.max_length:
            raise ValueError(
                f"A prompt has {prompt_length} tokens, but max_length is {self.max_length}. Set max_new_tokens"
            )
        return self.max_length - prompt_length

    def fewest_new_tokens(self, prompt_length: int) -> int:
        return max(self.min_length - prompt_length, 0) if self.min_new_tokens is None else self.min_new_tokens


_NAMES = [option.name for option in dataclasses.fields(Options)]
_ALIASES = {"num_return_sequences": "n", "stop_strings": "stop"}


def read_generation_config(files: Files, model_config: Mapping[str, Any]) -> tuple[dict[str, Any], frozenset[int]]:
    """A checkpoint's default options and its end-of-sequence tokens. Older ones keep both in config.json."""
    own = files.json("generation_config.json")
    config = own or dict(model_config)
    if not own and config.get("max_length") == 20:
        del config["max_length"]  # transformers' own default, which it used to write into every config
    eos = config.get("eos_token_id", model_config.get("eos_token_id"))
    eos_tokens = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if not all(type(token) is int for token in eos_tokens):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {eos!r}")
    return config, frozenset(eos_tokens)


def resolve_options(config: Mapping[str, Any], given: Mapping[str, Any], vocabulary: int) -> Options:
    """`config` is the checkpoint's generation config. An option given as None keeps its default."""
    for name in given.keys() - {*_NAMES, *_ALIASES, *_UNIMPLEMENTED}:
        guess = "".join(f". Did you mean {close}?" for close in difflib.get_close_matches(name, _NAMES, 1))
        raise ValueError(f"Unknown generation option {name!r}{guess}")
    defaults, given = (
        {_ALIASES.get(name, name): x for name, x in each.items() if x is not None} for each in (config, given)
    )
    if "max_length" in given:
        defaults.pop("max_new_tokens", None)
    if (
        given.get("do_sample", given.keys() & {"temperature", "top_k", "top_p", "min_p"})
        and given.get("temperature") != 0
    ):
        defaults |= {"do_sample": True, "num_beams": 1}  # the caller asks for sampling
    elif given.get("temperature") == 0 or given.get("num_beams", 1) != 1:
        defaults["do_sample"] = False
    if "response_format" in given and schema_of(given["response_format"]):
        for name, off in _AGAINST_GRAMMARS.items():
            if given.get(name, off) != off:
                raise ValueError(f"response_format cannot be combined with {name}")
            defaults.pop(name, None)

    values = {}
    for name, value in {**defaults, **given}.items():
        try:
            if name in _UNIMPLEMENTED and value not in (_UNIMPLEMENTED[name], []):
                raise ValueError(f"Stretto does not implement {name}={value!r}")
            if name in _NAMES:
                values[name] = _checked(name, value, vocabulary)
        except ValueError as error:
            if name in given:
                raise
            cure = f"{name}={_UNIMPLEMENTED[name]!r}" if name in _UNIMPLEMENTED else f"your own {name}"
            raise ValueError(f"{error}, set by the checkpoint. Pass {cure} to generate without it") from None
    if suppressed := config.get("suppress_tokens"):
        banned = _checked("logit_bias", dict.fromkeys(suppressed, -math.inf), vocabulary)
        values["logit_bias"] = banned | values.get("logit_bias", {})
    options = Options(**values)
    if given.get("min_new_tokens", 0) > (math.inf if options.max_new_tokens is None else options.max_new_tokens):
        raise ValueError(f"min_new_tokens ({options.min_new_tokens}) exceeds max_new_tokens ({options.max_new_tokens})")
    if options.num_beams > 1:
        _check_beams(options)
    return options


def _check_beams(options: Options) -> None:
    if options.n > options.num_beams:
        raise ValueError(f"n ({options.n}) exceeds num_beams ({options.num_beams})")
    conflicts = {
        "sampling": options.do_sample and options.temperature > 0,
        "stop": options.stop,
        "logprobs": options.logprobs is not None,
        "prompt_logprobs": options.prompt_logprobs is not None,
        "presence_penalty": options.presence_penalty,
        "frequency_penalty": options.frequency_penalty,
    }
    for name in filter(conflicts.get, conflicts):
        raise ValueError(
            f"Beam search (num_beams={options.num_beams}) cannot be combined with {name}. Pass num_beams=1"
        )


def check_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> Any:
    wanted = numbers.Integral if kind is int else numbers.Real
    if isinstance(value, bool) or not isinstance(value, wanted) or not low <= kind(value) <= high:
        limits = (
            "" if low == -math.inf else f" of at least {low:g}" if high == math.inf else f" from {low:g} to {high:g}"
        )
        raise ValueError(f"{name} must be {'an integer' if kind is int else 'a number'}{limits}, not {value!r}")
    return kind(value)


def _checked(name: str, value: Any, vocabulary: int) -> Any:
    if name in _RANGES:
        return check_number(name, value, *_RANGES[name])
    if name.endswith("_token_id"):
        token = value[0] if isinstance(value, list) and len(value) == 1 else value
        return check_number(name, token, int, 0, vocabulary - 1)
    if name == "early_stopping" and value == "never":
        return value
    if name == "response_format":
        return schema_of(value)
    if name == "stop":
        stops = (value,) if isinstance(value, str) else value
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
            raise ValueError(f"stop must be a string or a list of strings, none of them empty, not {value!r}")
        return tuple(stops)
    if name == "logit_bias":
        if not isinstance(value, Mapping):
            raise ValueError(f"logit_bias must map token ids to numbers, not {value!r}")
        return {
            check_number("A token id in logit_bias", token, int, 0, vocabulary - 1): (
                bias if bias == -math.inf else check_number("A finite logit_bias", bias, float, -1e30, 1e30)
            )
            for token, bias in value.items()
        }
    if not isinstance(value, bool):
        never = ', or "never"' if name == "early_stopping" else ""
        raise ValueError(f"{name} must be True or False{never}, not {value!r}")
    return value
