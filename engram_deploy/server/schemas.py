"""The bodies of requests. A field is acted on, known to change no result, or refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from engram_deploy.errors import field_problems
from engram_deploy.options import Pooling
from engram_deploy.runtimes.decoding.settings import MAX_TOP_LOGPROBS, Options
from engram_deploy.server.failures import ApiError
from engram_deploy.server.settings import MAX_CHOICES

_COMPLETION_TOKENS = 16  # OpenAI's default
_MAX_MESSAGES = 1 << 14
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_TokenCount = Annotated[int, Field(ge=0)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # Fields that no result depends on, whatever their value.
    harmless: ClassVar[set[str]] = set()
    # Features that this server lacks, each with the values that turn it off.
    lacking: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given, known = {k: v for k, v in fields.items() if v is not None}, cls.model_fields
        for name, value in given.items():
            if not (name in known or name in cls.harmless or value in cls.lacking.get(name, [])):
                off = [json.dumps(value) for value in cls.lacking.get(name, [])]
                advice = f"Leave it out, or set it to {off[0]}." if off else "Leave it out."
                message = f"This server does not support {name[:60]!r}. {advice}"
                raise ApiError(400, message, name[:60], "unsupported_parameter")
        return given


class Body(Fields):
    model: str | None = None
    user: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            raise ApiError(400, field_problems(error), str(place[0]) if place else None) from None


class StreamOptions(Fields):
    harmless = {"include_obfuscation"}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    lacking = {"frequency_penalty": [0], "presence_penalty": [0]}

    max_tokens: _TokenCount | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: float = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: int | None = None
    stop: Any = None
    logit_bias: Any = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    # The rest have the names that vLLM gives them.
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: _TokenCount = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] = []
    return_token_ids: bool = False
    cache_salt: str | None = None

    @property
    def top_count(self) -> int | None:
        """How many of the likeliest tokens to give. None if no log-probability is wanted."""
        raise NotImplementedError

    def new_tokens(self, room: int) -> int:
        """The most to make, where the context has `room` left."""
        raise NotImplementedError

    def options(self, own_stop_ids: tuple[int, ...]) -> Options:
        salt = self.cache_salt or self.prompt_cache_key or self.safety_identifier or self.user
        return Options(
            temperature=self.temperature if self.top_p else 0,  # that leaves only the likeliest
            top_p=self.top_p or 1,
            top_k=max(self.top_k, 0),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self._bias(),
            seed=self.seed if self.seed is None or self.seed >= 0 else self.seed % 2**64,
            min_new_tokens=self.min_tokens,
            stop=self.stop,
            stop_ids=[*(() if self.ignore_eos else own_stop_ids), *self.stop_token_ids],
            logprobs=self.top_count is not None,
            top_logprobs=self.top_count,
            cache_salt=salt,
        )

    @model_validator(mode="after")
    def _stop_is_text(self) -> Self:
        if not isinstance(self.stop, str | list | None):
            raise ApiError(400, "stop must be a string or a list of strings.", "stop")
        return self

    def _bias(self) -> dict[int, float] | None:
        if self.logit_bias is None:
            return None
        try:
            return {int(token): bias * 1.0 for token, bias in self.logit_bias.items()}
        except (AttributeError, ValueError, TypeError, OverflowError):
            message = 'logit_bias must map ids to numbers, as in {"7": -100}.'
            raise ApiError(400, message, "logit_bias") from None


class CompletionBody(GenerationBody):
    lacking = GenerationBody.lacking | {"suffix": [""]}

    prompt: Any
    echo: bool = False
    logprobs: _TopCount | None = None
    best_of: int | None = None

    @model_validator(mode="after")
    def _ranks_nothing(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            message = "This server does not support a best_of above n. Leave it out."
            raise ApiError(400, message, "best_of", "unsupported_parameter")
        return self

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    def new_tokens(self, room: int) -> int:
        usual = max(1, min(_COMPLETION_TOKENS, room), self.min_tokens)
        return usual if self.max_tokens is None else self.max_tokens

    def options(self, own_stop_ids: tuple[int, ...]) -> Options:
        scored = self.echo and self.logprobs is not None
        return super().options(own_stop_ids) | Options(prompt_logprobs=scored)


class Message(BaseModel):
    """Its other fields, such as `name` and `tool_calls`, go to the chat template as they are."""

    model_config = ConfigDict(strict=True, extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None

    @model_validator(mode="after")
    def _only_text(self) -> Self:
        if isinstance(self.content, list) and all(
            isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
            for part in self.content
        ):
            self.content = "\n".join(part["text"] for part in self.content)
        if not (type(self.content) is str or (self.content is None and self.role == "assistant")):
            raise ValueError("content must be a string, or a list of parts of the type 'text'")
        return self


class ChatBody(GenerationBody):
    harmless = {
        *("metadata", "service_tier", "parallel_tool_calls", "prediction"),
        *("prompt_cache_options", "prompt_cache_retention"),
    }
    lacking = GenerationBody.lacking | {
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "store": [False],
    }

    messages: Annotated[
        list[Message], Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)
    ]
    max_completion_tokens: _TokenCount | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Give one of them")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def new_tokens(self, room: int) -> int:
        limits = self.max_completion_tokens, self.max_tokens, max(1, room)
        return next(limit for limit in limits if limit is not None)


class PredictionBody(Body):
    input: Any
    strict: bool = True


class EmbeddingBody(PredictionBody):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Pooling = "mean"
    normalize: bool = False
