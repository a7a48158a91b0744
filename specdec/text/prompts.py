"""The one reader of prompt and training files: what a row means. See docs/prompts.md."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.text.chat import Chat, ChatOptions, as_chat
from specdec.text.files import place, read_records
from specdec.text.masks import read_ids
from specdec.text.values import checked_text, unpacked

_IDS = ("token_ids", "input_ids")
_CHATS = ("messages", "conversations")
FORMS = (*_IDS, *_CHATS, "turns", "prompt", "text", "instruction", "conversation")
"""A row has one of these keys. If it has several, the first counts."""
_ANSWERS = ("completion", "response", "output")


@dataclass(frozen=True)
class Prompt:
    """One row of a file.

    Attributes:
        content: A user's words, a chat, or token ids.
        line: Where the row starts, from 1.
        options: What the row itself says about rendering it.
        verbatim: `content` is a document to learn, not a user's words.
        mask: For token ids, which of them training should predict.
        answer: The turns that follow `content`, if the row holds them apart.
        follow_ups: The user's later `turns`, as the row has them.
    """

    content: str | Chat | list[int]
    category: str | None = None
    line: int = 0
    options: ChatOptions = field(default_factory=ChatOptions)
    verbatim: bool = False
    mask: list[bool] | None = None
    answer: Chat | None = None
    follow_ups: Sequence[str] = ()


@dataclass(frozen=True)
class BadRow:
    line: int
    reason: str


def read_prompts(path: str | os.PathLike[str]) -> list[Prompt]:
    """Every row of a prompt file. Raises `SpecdecError`, with line and cause, at a bad one.

    >>> read_prompts("nowhere.jsonl")
    Traceback (most recent call last):
    specdec.errors.SpecdecError: cannot read nowhere.jsonl: No such file or directory
    """
    prompts = []
    for row in read_rows(path, training=False):
        if isinstance(row, BadRow):
            raise SpecdecError(f"{place(path, row.line)}: {row.reason}")
        prompts.append(row)
    if not prompts:
        raise SpecdecError(f"{path} holds no prompts")
    return prompts


def read_rows(
    path: str | os.PathLike[str], *, training: bool = True, answers: bool = True
) -> Iterator[Prompt | BadRow]:
    """Every row, good or bad. Only `training` has documents and masks, and may want `answers`."""
    for line, value in read_records(Path(path).expanduser(), FORMS, documents=training):
        try:
            yield _row(_fields(value()), line, training, training and answers)
        except SpecdecError as error:
            yield BadRow(line, str(error))


def _words(value: Any, what: str) -> str:
    if not checked_text(value, what).strip():
        raise SpecdecError(f"{what} is empty")
    return value


def _fields(value: Any) -> dict[str, Any]:
    match value:
        case dict():
            return {key: x for key, x in value.items() if x is not None}
        case str():
            return {"prompt": value}
        case [dict(), *_]:
            return {"messages": value}
        case [int(), *_]:
            return {"token_ids": value}
    raise SpecdecError('a row must be text, a chat, ids or an object, such as {"prompt": "..."}')


def _row(fields: dict[str, Any], line: int, training: bool, answers: bool) -> Prompt:
    form = next((form for form in FORMS if form in fields), None)
    if form is None:
        raise SpecdecError(f"the row has a value for none of the keys {', '.join(FORMS)}")
    if form == "text" and "instruction" in fields and not training:
        form = "instruction"  # Alpaca's text holds the answer too
    category = unicodedata.normalize("NFC", str(fields.get("category", ""))).strip() or None
    if form in _IDS:
        ids, mask = read_ids(fields, form, masked=training)
        return Prompt(ids, category, line, mask=mask)
    if form == "text" and training:
        return Prompt(_words(fields[form], form), category, line, verbatim=True)
    content = _content(fields, form)
    answered = form != "prompt" and isinstance(content, list) and content[-1]["role"] == "assistant"
    answer = _answer(fields) if answers and not answered else None
    later = unpacked(fields[form], form)[1:] if form == "turns" else ()
    return Prompt(content, category, line, _options(fields), answer=answer, follow_ups=later)


def _content(fields: dict[str, Any], form: str) -> str | Chat:
    value = fields[form]
    if form in (*_CHATS, "conversation") or (form == "prompt" and isinstance(value, list)):
        chat = as_chat(unpacked(value, form), form)
        if not any(message["role"] == "user" for message in chat):
            raise SpecdecError("the chat has no user message" if chat else "the chat is empty")
        return chat
    if form == "turns":
        if not (isinstance(value := unpacked(value, form), list) and value):
            raise SpecdecError("turns must be a list of at least one text")
        value = value[0]
    return _alpaca(fields) if form == "instruction" else _words(value, form)


def _alpaca(fields: dict[str, Any]) -> str | Chat:
    """An instruction and its matter, after any earlier pairs of question and answer."""
    keys = ("instruction", "input", "context")
    parts = (checked_text(fields.get(key, ""), key) for key in keys)
    words = _words("\n\n".join(filter(str.strip, parts)), "instruction")
    if not (history := unpacked(fields.get("history"), "history")):
        return words
    if not (isinstance(history, list) and all(type(x) is list and len(x) == 2 for x in history)):
        raise SpecdecError("history must be a list of pairs of a question and its answer")
    texts = enumerate([*(text for pair in history for text in pair), words])
    return as_chat([{"role": "assistant" if n % 2 else "user", "content": x} for n, x in texts])


def _answer(fields: dict[str, Any]) -> Chat | None:
    key = next((key for key in _ANSWERS if fields.get(key) not in (None, "", [])), None)
    if key is None:
        return None
    if isinstance(value := fields[key], list | dict):
        return as_chat(value if isinstance(value, list) else [value], key)
    return [{"role": "assistant", "content": checked_text(value, key)}]


def _options(fields: dict[str, Any]) -> ChatOptions:
    packed = ("tools", "chat_template_kwargs", "continue_final_message")
    return ChatOptions(
        system=fields.get("system") or fields.get("system_prompt") or None,
        **{key: unpacked(fields.get(key), key) for key in packed},
    )
