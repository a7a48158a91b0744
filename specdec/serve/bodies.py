"""The fields of a request. One that is not here is refused, since it might change the result."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from specdec.policy.params import SamplingKeywords
from specdec.serve import limits
from specdec.serve.errors import Failure
from specdec.text.values import checked_text, parsed

type Schema = dict[str, Any]

_LABELS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
"""They say nothing about the answer."""
_NEUTRAL = {
    "add_generation_prompt": True,
    "best_of": 1,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "skip_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
}
"""Not supported, but for the value that changes nothing."""
_SAME_NAME = {"temperature", "top_k", "top_p", "min_p", "seed", "stop", "stop_token_ids"}
_SAME_NAME |= {"repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias"}
_SAME_NAME |= {"ignore_eos", "draft_tokens"}


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(_Fields, extra="ignore"):
    include_usage: bool = False


class NamedSchema(_Fields, extra="ignore"):
    value: Schema = Field(alias="schema")


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema and the type "json_schema" go together')
        return self


class StructuredOutputs(_Fields):
    json_schema: Schema | str | None = Field(default=None, alias="json")
    regex: str | None = None
    grammar: str | None = None


class Body(_Fields):
    """What both routes take. Where a default is None, it is that of `SamplingParams`."""

    model: str | None = None
    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = None
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    stop: list[Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]] = Field(
        [], max_length=limits.STOPS
    )
    stop_token_ids: list[int] | None = Field(None, max_length=limits.STOPS)
    ignore_eos: bool | None = None
    draft_tokens: int | None = None
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            given = parsed(data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise Failure(400, "the body is not valid UTF-8") from None
        if not isinstance(given, dict):
            raise Failure(400, "the body must be a JSON object")
        checked_text(json.dumps(given, ensure_ascii=False), "the body")
        idle = _LABELS | {name for name, value in _NEUTRAL.items() if given.get(name) == value}
        try:
            return cls.model_validate({name: x for name, x in given.items() if name not in idle})
        except ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
            param = ".".join(map(str, fault["loc"]))[:100]
            cause = "not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
            raise Failure(400, f"{param}: {cause}", param) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @property
    def settings(self) -> SamplingKeywords:
        """Those that follow from the common fields alone."""
        own: Any = self.model_dump(include=_SAME_NAME, exclude_none=True)
        return own | {"min_new_tokens": self.min_tokens} | self.constraint

    @property
    def constraint(self) -> dict[str, Any]:
        """A schema, a regular expression or a grammar, under its name in `SamplingParams`."""
        own, wanted = self.structured_outputs.model_dump(exclude_none=True), self.response_format
        if wanted.type == "text":
            return own
        if own:
            raise Failure(400, "give response_format or structured_outputs, not both")
        return {
            "json_schema": wanted.json_schema.value if wanted.json_schema else {"type": "object"}
        }


class CompletionBody(Body):
    prompt: list[Any] = Field(min_length=1, max_length=limits.CHOICES)
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0)

    @field_validator("prompt", mode="before")
    @classmethod
    def _batch(cls, given: Any) -> Any:
        batch = (
            given if isinstance(given, list) and given and type(given[0]) is not int else [given]
        )
        for prompt in batch:
            if not (isinstance(prompt, str | list) and prompt):
                raise ValueError("each prompt must be text or token ids, and not empty")
            if isinstance(prompt, list) and set(map(type, prompt)) != {int}:
                raise ValueError("token ids must be whole numbers")
        return batch


class Function(_Fields, extra="allow"):
    name: str = Field(min_length=1)
    parameters: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    """Its `tools` reach the template as they came, since the order of their keys is in the text."""

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=limits.MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    tools: list[dict[str, Any]] = Field([], max_length=limits.TOOLS)
    checked_tools: list[Tool] = Field([], alias="tools")
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
