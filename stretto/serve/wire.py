"""The requests' bodies. A field that is not named here is refused, so none is ever silently ignored."""

import asyncio
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import Field

from stretto.kernels.sampling import MAX_TOP_LOGPROBS
from stretto.serve.errors import ApiError

INLINE_BYTES = 8192  # a longer body is checked on another thread, so that streams go on meanwhile
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
FailFast = Field(fail_fast=True)  # or a long list of the wrong type would make an error for each of its items
Texts = Annotated[list[str], FailFast]
TokenIds = Annotated[list[int], FailFast]


class Record(pydantic.BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """A null counts as an absent field. No default is mutable, since pydantic would copy it for each request."""

    IGNORED: ClassVar[tuple[str, ...]] = ()  # fields that cannot change the answer
    OFF: ClassVar[dict[str, tuple[object, ...]]] = {}  # fields that we lack, with the values that ask for nothing

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.IGNORED and value not in cls.OFF.get(name, ())
        }


class Body(Record):
    IGNORED: ClassVar[tuple[str, ...]] = (
        "user",
        "store",
        "metadata",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
    )

    model: str | None = None

    @classmethod
    async def read(cls, body: bytes) -> Self:
        return cls._parse(body) if len(body) <= INLINE_BYTES else await asyncio.to_thread(cls._parse, body)

    @classmethod
    def _parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(pydantic_core.from_json(body, allow_inf_nan=False, cache_strings="keys"))
        except pydantic.ValidationError as error:
            problems = error.errors(include_url=False, include_input=False, include_context=False)
            problem = max(problems, key=lambda problem: len(problem["loc"]))  # a union's branch that got furthest
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON: {error}") from None
        # Pydantic puts the names of a union's branches among the fields and indices.
        path = ".".join(str(x) for x in problem["loc"] if "[" not in str(x) and x not in ("str", "bool", "int"))
        if not path:
            raise ApiError(400, "The body must be a JSON object")
        if problem["type"] == "extra_forbidden":
            raise ApiError(400, f"Stretto does not implement {path}", path, "unsupported_parameter")
        raise ApiError(400, f"{path}: {problem['msg']}", path)


class StreamOptions(Record):
    IGNORED = ("include_obfuscation",)

    include_usage: bool = False


class Sampling(Record):
    """The fields that are also `Engine`'s options."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    n: Positive = 1
    seed: int | None = None
    stop: str | Texts | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: dict[str, Any] | None = None

    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    min_new_tokens: int | None = None
    ignore_eos: bool | None = None
    num_beams: Positive | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None


class GenerationBody(Body, Sampling):
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False


class CompletionBody(GenerationBody):
    OFF = {"best_of": (1,), "suffix": ("",)}

    prompt: str | Texts | TokenIds | Annotated[list[TokenIds], FailFast]
    echo: bool = False
    logprobs: TopLogprobs | None = None


class TextPart(Record):
    type: Literal["text"]
    text: str


class Message(Record):
    IGNORED = ("parsed",)  # the official client's own reading of an earlier reply
    OFF = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], FailFast]
    name: str | None = None


class ChatBody(GenerationBody):
    IGNORED = (*Body.IGNORED, "parallel_tool_calls")
    OFF = {"tools": ([],), "tool_choice": ("none", "auto"), "modalities": (["text"],)}

    messages: Annotated[list[Message], FailFast]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] | None = None

    @pydantic.field_validator("chat_template_kwargs")
    @classmethod
    def _refuse_what_is_no_variable(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name in filter(variables.get, ("continue_final_message", "tools", "documents", "chat_template")):
            raise pydantic_core.PydanticCustomError("unsupported", "Stretto does not implement {name}", {"name": name})
        return variables


class EncodingBody(Body):
    truncate: bool = False


class EmbeddingBody(EncodingBody):
    input: str | Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _refuse_token_ids(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            raise pydantic_core.PydanticCustomError(
                "token_ids",
                "Send text, since token ids are likely to be another tokenizer's. "
                "In LangChain, set check_embedding_ctx_length=False",
            )
        return value


class ClassifyBody(EncodingBody):
    input: str | Annotated[list[str | Annotated[Texts, Field(min_length=2, max_length=2)]], FailFast]
    top_k: Positive | None = None


class RerankBody(EncodingBody):
    query: str
    documents: Texts
    top_n: Positive | None = None
    return_documents: bool = False
