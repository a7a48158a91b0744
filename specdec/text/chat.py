"""A chat in the one form that templates are given, and what a caller may say about rendering it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypedDict

from specdec.errors import SpecdecError
from specdec.text.values import checked_text, unpacked

type Messages = Sequence[Mapping[str, Any]]
type Chat = list[dict[str, Any]]
"""Messages that `as_chat` has checked. Each has a `role`, and text as its `content`."""

_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "bing", "bard", "model"), "assistant"
)
_OWN_KEYS = ("role", "from", "content", "value")
_TEXT_PARTS = ("text", "input_text", "output_text")
_NOT_VARIABLES = {
    *("messages", "conversation", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"),
    *("padding", "truncation", "max_length", "sanitize_control_tokens"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
"""Arguments of transformers' own, which would never reach the template."""


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """How text and chats become ids. None leaves the choice to the defaults beneath.

    Attributes:
        chat: Whether text is a user's turn. By default it is, unless it is a rendered chat.
        system: The system message of a chat that has none.
        tools: JSON schemas, or functions with type hints and a docstring.
        chat_template_kwargs: The template's own variables, such as `enable_thinking`.
        continue_final_message: A last assistant turn is continued, not answered afresh.
    """

    chat: bool | None = None
    system: str | None = None
    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool | None = None

    def __post_init__(self) -> None:
        for name in ("chat", "continue_final_message"):
            if (value := getattr(self, name)) not in (None, True, False):
                raise SpecdecError(f"{name} must be true or false, got {value!r:.40}")
        if self.system is not None:
            checked_text(self.system, "system")
        tools = () if self.tools is None else self.tools
        if not _is_list(tools) or not all(isinstance(x, dict) or callable(x) for x in tools):
            raise SpecdecError(f"tools must be a list of JSON schemas, got {tools!r:.40}")
        names = {} if self.chat_template_kwargs is None else self.chat_template_kwargs
        if not (isinstance(names, Mapping) and all(isinstance(name, str) for name in names)):
            raise SpecdecError(f"chat_template_kwargs must map names to values, got {names!r:.40}")
        if taken := names.keys() & _NOT_VARIABLES:
            raise SpecdecError(f"chat_template_kwargs cannot set {min(taken)!r}")

    def over(self, defaults: Self) -> Self:
        """These options, and `defaults` for what they leave open."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.chat_template_kwargs is not None and defaults.chat_template_kwargs:
            variables = {**defaults.chat_template_kwargs, **self.chat_template_kwargs}
            given["chat_template_kwargs"] = variables
        return replace(defaults, **given) if given else defaults


class ChatKeywords(TypedDict, total=False):
    """`ChatOptions`, for editors."""

    chat: bool | None
    system: str | None
    tools: Sequence[Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


def as_chat(messages: Any, what: str = "a chat") -> Chat:
    """From messages as OpenAI's API, transformers or ShareGPT spell them."""
    if not (_is_list(messages) and all(isinstance(message, Mapping) for message in messages)):
        raise SpecdecError(f"{what} must be a list of objects with a role and a content")
    return [_message(message, f"message {n}") for n, message in enumerate(messages, 1)]


def unanswered(chat: Chat) -> Chat:
    """Without the answers that it ends with."""
    end = len(chat)
    while end and chat[end - 1]["role"] == "assistant":
        end -= 1
    if not end:
        raise SpecdecError("the chat has nothing to answer")
    return chat[:end]


def _message(message: Mapping[str, Any], what: str) -> dict[str, Any]:
    role = checked_text(message.get("role", message.get("from")), f"the 'role' of {what}")
    role, content = role.strip().lower(), message.get("content", message.get("value"))
    # Templates ask whether a key is there, and tables fill in empty ones.
    extras = {key: value for key, value in message.items() if value and key not in _OWN_KEYS}
    if role == "function_call":  # ShareGPT's
        role, content, extras["function_call"] = "assistant", None, content
    if "function_call" in extras and "tool_calls" not in extras:
        calls = unpacked(extras.pop("function_call"), f"the function call of {what}")
        calls = calls if _is_list(calls) else [calls]
        extras["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if "tool_calls" in extras:
        extras["tool_calls"] = _calls(extras["tool_calls"], f"the tool calls of {what}")
        content = "" if content is None else content
    role = _ROLES.get(role, role)
    if role == "assistant" and message.get("weight") == 0:  # not to be learned
        extras["weight"] = 0
    if _is_list(content):
        content = "".join(_part(part, what) for part in content)
    if not (role == "tool" and isinstance(content, Mapping)):  # which templates write as JSON
        checked_text(content, f"the 'content' of {what}")
    return {"role": role, "content": content} | extras


def _calls(value: Any, what: str) -> list[Mapping[str, Any]]:
    calls = unpacked(value, what)
    if not _is_list(calls) or not all(
        isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping)
        for call in calls
    ):
        raise SpecdecError(f"{what} must be a list of objects with a name and arguments")
    return list(calls)


def _part(part: Any, what: str) -> str:
    if isinstance(part, Mapping):
        if (kind := part.get("type", "text")) not in _TEXT_PARTS:
            raise SpecdecError(f"{what} has a part of type {kind!r:.40}, and only text can be read")
        part = part.get("text")
    return checked_text(part, f"each part of {what}")


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
