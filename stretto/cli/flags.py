"""The flags that several commands share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Model = Annotated[str, typer.Argument(help="A Hugging Face Hub name or a folder.")]
Flags = dict[str, tuple[Any, str]]  # a type and a help text, by name
Command = Callable[..., None]

DEVICE_FLAGS: Flags = {
    "device": (str, "cpu, cuda or cuda:N. The default is the GPU, if there is one."),
    "dtype": (str, "float32, float16 or bfloat16. The default is 16 bits on a GPU and float32 on a CPU."),
    "quantize": (str, "int8 or fp8: hold the weights in 8 bits."),
    "max_context": (int, "The most tokens in a sequence."),
}
ENGINE_FLAGS: Flags = DEVICE_FLAGS | {
    "max_batch_size": (int, "The most sequences that run at once."),
    "speculate": (str, "Guess ahead, from ngram or with a smaller model's hub name or folder."),
    "cache_tokens": (int, "The size of the KV cache."),
}
GENERATION_FLAGS: Flags = {
    "max_new_tokens": (int, "The most tokens to generate."),
    "min_new_tokens": (int, "Ban the end-of-sequence token until this many are generated."),
    "temperature": (float, "Sample at this temperature. 0 is greedy."),
    "top_k": (int, "Sample from the k likeliest tokens."),
    "top_p": (float, "Sample from the likeliest tokens that hold this much probability."),
    "min_p": (float, "Sample from the tokens at least this likely, relative to the best."),
    "repetition_penalty": (float, "Above 1, discourages tokens of the prompt and the output."),
    "presence_penalty": (float, "Subtracted from the logit of each token already generated."),
    "frequency_penalty": (float, "Subtracted once for each time that a token was generated."),
    "stop": (list[str], "Stop before this text. May be repeated."),
    "seed": (int, "Makes sampling repeatable."),
    "ignore_eos": (bool, "Go on past end-of-sequence tokens."),
    "truncate": (bool, "Cut an encoder-decoder's source if it is too long."),
    "no_repeat_ngram_size": (int, "Never repeat a run of this many tokens."),
    "num_beams": (int, "Above 1, search with this many beams."),
    "length_penalty": (float, "A beam's score is divided by its length to this power."),
    "option": (list[str], "Any other option, as NAME=JSON, such as early_stopping=true. May be repeated."),
}


def with_flags(**panels: Flags) -> Callable[[Command], Command]:
    """Show these flags to typer as parameters of a command that takes them in its `**flags`. Each defaults to None."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = list(signature.parameters.values())[:-1]
        for panel, flags in panels.items():
            for name, (kind, text) in flags.items():
                option = typer.Option(f"--{name.replace('_', '-')}", help=text, rich_help_panel=panel)
                annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
                parameters.append(
                    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                )
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
