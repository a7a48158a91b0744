"""The one renderer of chats. What a template does is found by trying it, not by reading it."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from specdec.errors import SpecdecError
from specdec.text.chat import Chat, ChatOptions
from specdec.text.values import parsed

type Ending = Literal["new turn", "open", "closed"]
"""After the last message: the start of an answer, nothing at all, or only that message's end."""

HOLE = "\ue000"
"""Stands for a message's words, to see where a template puts them."""

_NAME = "an_argument"
_ARGUMENTS = {_NAME: 1}
_MARK = re.compile(r"<[^<>]+>|\[[^\[\]]+\]|\S+")


class Template:
    """The chat template of a transformers tokenizer."""

    def __init__(self, tokenizer: Any):
        self._tokenizer = tokenizer

    def render(self, chat: Chat, options: ChatOptions, ending: Ending = "new turn") -> str:
        """Refuses a chat of which the template would leave out a message."""
        if not self._tokenizer.chat_template:
            raise SpecdecError("the prompt is a chat, but the tokenizer has no chat template")
        if options.system and chat[0]["role"] not in ("system", "developer"):
            chat = [{"role": "system", "content": options.system}, *chat]
        if any("tool_calls" in message for message in chat):
            chat = self._with_calls_it_takes(chat, options)
        text = self._apply(chat, options, ending)
        # Some write the system message only beside a last user's turn, which inference has.
        for index in self._unseen(chat, text, options, ending) if ending != "closed" else ():
            other = [*chat[:index], chat[index] | {"content": HOLE}, *chat[index + 1 :]]
            if self._apply(other, options, ending) == text:
                role = f"{chat[index]['role']!r:.40}"
                raise SpecdecError(f"the chat template leaves out the message of role {role}")
        return text

    def as_rendered(self, text: str) -> str | None:
        """`text` with any BOS that it lacks, if this template wrote it. Otherwise None.

        It must start as the template's chats do, and end a user's turn as they do. So a question
        about the template's marks is still a question.
        """
        starts, handover, bos = self._marks
        if not (handover and text.lstrip().startswith(starts)):
            return None
        ends_turn = text.rstrip().endswith(_first_mark(handover))
        if not (ends_turn or squeezed(handover) in squeezed(text)):
            return None
        return text if text.lstrip().startswith(bos) else bos + text

    @cached_property
    def _marks(self) -> tuple[tuple[str, ...], str, str]:
        """How its chats may start, what leads from a user's words to an answer, and its BOS."""
        system, user, answer = (
            {"role": role, "content": HOLE} for role in ("system", "user", "assistant")
        )
        head, _, asking = self._tried([user], ChatOptions(), "new turn").partition(HOLE)
        answered = self._tried([user, answer], ChatOptions()).partition(HOLE)[2]
        heads = head, self._tried([system, user], ChatOptions()).partition(HOLE)[0]
        bos = self._tokenizer.bos_token or ""
        starts = {_first_mark(x) for one in heads for x in (one, one.removeprefix(bos))} - {""}
        handover = asking[: shared_length(asking, answered or asking)].strip()
        return tuple(starts), handover, bos if head.startswith(bos) else ""

    def _unseen(self, chat: Chat, text: str, options: ChatOptions, ending: Ending) -> list[int]:
        """The messages that `text` may lack. One more rendering clears all that it only alters."""
        marks = {
            index: f"{HOLE}{index}{HOLE}"
            for index, message in enumerate(chat)
            if message["role"] not in ("user", "assistant") and str(message["content"]) not in text
        }
        marked = [x | {"content": marks[n]} if n in marks else x for n, x in enumerate(chat)]
        found = self._tried(marked, options, ending) if marks else ""
        return [index for index, mark in marks.items() if mark not in found]

    def _with_calls_it_takes(self, chat: Chat, options: ChatOptions) -> Chat:
        """Most templates need text as content, but some write calls only where there is none."""
        bare = [x | {"content": x["content"] or None} if "tool_calls" in x else x for x in chat]
        for one in (chat, bare):
            if fitted := self._with_arguments_it_takes(one, options):
                return fitted
        return chat

    def _with_arguments_it_takes(self, chat: Chat, options: ChatOptions) -> Chat | None:
        """Templates join arguments as text, serialise them, or do either. None if it does not."""
        as_text = json.dumps(_ARGUMENTS)
        from_text = self._tried(_with_arguments(chat, lambda _: as_text), options)
        from_objects = self._tried(_with_arguments(chat, lambda _: _ARGUMENTS), options)
        if _NAME not in from_text + from_objects:
            return None
        takes_text = as_text in from_text
        takes_objects = _NAME in from_objects and repr(_ARGUMENTS) not in from_objects

        def fitted(arguments: Any) -> Any:
            if not isinstance(arguments, str):
                only_text = takes_text and not takes_objects
                return json.dumps(arguments, ensure_ascii=False) if only_text else arguments
            if not takes_text:
                with suppress(SpecdecError):  # a model may write arguments that are not JSON
                    return parsed(arguments or "{}")
            return arguments

        return _with_arguments(chat, fitted)

    def _tried(self, chat: Chat, options: ChatOptions, ending: Ending = "closed") -> str:
        """Empty if the template refuses."""
        try:
            return self._apply(chat, options, ending)
        except SpecdecError:
            return ""

    def _apply(self, chat: Chat, options: ChatOptions, ending: Ending) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                chat,
                tools=list(options.tools) if options.tools else None,
                add_generation_prompt=ending == "new turn",
                continue_final_message=ending == "open",
                tokenize=False,
                **options.chat_template_kwargs or {},
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())[:200]
            raise SpecdecError(f"the chat template refused the messages: {cause}") from error


def squeezed(text: str) -> str:
    """Without white space, which templates change freely."""
    return "".join(text.split())


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of the start that they have in common."""
    differing = (at for at, (x, y) in enumerate(zip(one, other, strict=False)) if x != y)
    return next(differing, min(len(one), len(other)))


def _first_mark(text: str) -> str:
    return found[0] if (found := _MARK.search(text)) else ""


def _with_arguments(chat: Chat, change: Callable[[Any], Any]) -> Chat:
    def changed(call: Any) -> Any:
        if "function" in call:
            return {**call, "function": changed(call["function"])}
        return {**call, "arguments": change(call.get("arguments", {}))}

    return [
        x | {"tool_calls": list(map(changed, x["tool_calls"]))} if "tool_calls" in x else x
        for x in chat
    ]
