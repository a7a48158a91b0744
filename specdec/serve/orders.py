"""From a request's body to work for the engine. All that is slow happens here, off its thread."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specdec.engine import Engine
from specdec.policy.params import SamplingKeywords, SamplingParams
from specdec.serve import limits
from specdec.serve.bodies import Body, ChatBody, CompletionBody, Function
from specdec.serve.errors import Failure
from specdec.text.chat import ChatOptions, as_chat
from specdec.text.tokenizer import Tokenizer

_CHARACTERS_A_TOKEN = 16
"""Several times the usual."""


@dataclass(frozen=True)
class Order:
    """`n` samples of each prompt. If it is to `stream`, their tokens are reported as they come."""

    prompts: list[list[int]]
    settings: SamplingKeywords
    n: int
    stream: bool

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


def completion_order(body: CompletionBody, engine: Engine, tokenizer: Tokenizer) -> Order:
    if not (body.max_tokens or body.echo):
        raise Failure(400, "max_tokens can be 0 only with echo", "max_tokens")
    prompts = [
        tokenizer.encode(_not_far_too_long(x, engine, tokenizer), chat=False)
        if isinstance(x, str)
        else x
        for x in body.prompt
    ]
    own: SamplingKeywords = {
        "top_logprobs": body.logprobs or 0,
        "prompt_logprobs": body.echo and body.logprobs is not None,
    }
    return _order(body, engine, prompts, max(body.max_tokens, 1), own)


def chat_order(
    body: ChatBody, engine: Engine, tokenizer: Tokenizer, defaults: ChatOptions
) -> Order:
    if body.top_logprobs and not body.logprobs:
        raise Failure(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    tools = [] if body.tool_choice == "none" else body.tools
    forced = forced_functions(body)
    if tools and body.constraint:
        raise Failure(400, "tools cannot be called in an answer of a fixed format", "tools")
    if tools and not forced and any(tool.function.strict for tool in body.checked_tools):
        raise Failure(400, 'a strict tool needs a tool_choice of "required" or its name', "tools")
    text = _rendered(body, tokenizer, defaults, tools)
    if tools and not forced and text == _rendered(body, tokenizer, defaults, []):
        raise Failure(400, "this model's chat template does not take tools", "tools")
    own: SamplingKeywords = {"top_logprobs": body.top_logprobs}
    if forced:
        own["json_schema"] = _call_schema(forced)
    ids = tokenizer.ids(_not_far_too_long(text, engine, tokenizer))
    return _order(body, engine, [ids], body.max_completion_tokens or body.max_tokens, own)


def forced_functions(body: ChatBody) -> list[Function]:
    """Those of which the answer must be one call."""
    if body.tool_choice in ("auto", "none"):
        return []
    functions = [tool.function for tool in body.checked_tools]
    if not isinstance(body.tool_choice, str):
        functions = [one for one in functions if one.name == body.tool_choice.function.name]
    if not functions:
        raise Failure(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
    return functions


def _call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    def call(index: int, function: Function) -> dict[str, Any]:
        # With an id of its own, a schema's references still start from its own root.
        arguments = {"$id": f"json-schema:///function-{index}"} | function.parameters
        fields = {"name": {"const": function.name}, "arguments": arguments}
        closed = {"required": list(fields), "additionalProperties": False}
        return {"type": "object", "properties": fields} | closed

    return {"anyOf": [call(index, function) for index, function in enumerate(functions)]}


def _rendered(
    body: ChatBody, tokenizer: Tokenizer, defaults: ChatOptions, tools: list[dict[str, Any]]
) -> str:
    source, variables = str(tokenizer.inner.chat_template), body.chat_template_kwargs
    if body.reasoning_effort:
        if "reasoning_effort" not in source:
            cause = "this model's chat template does not take reasoning_effort"
            raise Failure(400, cause, "reasoning_effort")
        variables = variables | {"reasoning_effort": body.reasoning_effort}
    chat = as_chat(body.messages, "messages")
    if "developer" not in source:  # OpenAI's newer name for the role
        chat = [x | {"role": "system"} if x["role"] == "developer" else x for x in chat]
    options = ChatOptions(tools=tools, chat_template_kwargs=variables).over(defaults)
    continued = body.continue_final_message and chat[-1]["role"] == "assistant"
    return tokenizer.template.render(chat, options, "open" if continued else "new turn")


def _not_far_too_long(text: str, engine: Engine, tokenizer: Tokenizer) -> str:
    """Megabytes take seconds to tokenise, and their start is enough to refuse them."""
    start = text[: _CHARACTERS_A_TOKEN * engine.longest_request]
    if start != text and len(tokenizer.ids(start)) > 2 * engine.longest_request:
        raise _too_long(engine)
    return text


def _too_long(engine: Engine) -> Failure:
    cause = (
        f"a prompt leaves no room for output within the limit of {engine.longest_request} tokens"
    )
    return Failure(400, cause, code="context_length_exceeded")


def _order(
    body: Body, engine: Engine, prompts: list[list[int]], most: int | None, own: SamplingKeywords
) -> Order:
    if len(prompts) * body.n > limits.CHOICES:
        raise Failure(400, f"prompts × n can be at most {limits.CHOICES}", "n")
    longest, limit = max(map(len, prompts)), engine.longest_request
    if longest >= limit:
        raise _too_long(engine)
    weight = 1 + own["top_logprobs"] * own.get("prompt_logprobs", False)
    if sum(map(len, prompts)) * body.n * weight > limits.PROMPT_TOKENS:
        cause = "the prompts' tokens × n, with any echoed alternatives,"
        raise Failure(400, f"{cause} can be at most {limits.PROMPT_TOKENS:,}")
    most = most or limit
    if limit < engine.max_length:  # The engine cuts at its context's end, but not at its pool's.
        most = min(most, limit - longest)
    settings = body.settings | own
    settings["max_new_tokens"] = most
    # The engine's own seeds would repeat in every run of the server, and in every replica.
    settings.setdefault("seed", secrets.randbits(63))
    engine.check_grammar(SamplingParams(**settings))
    return Order(prompts, settings, body.n, body.stream)
