"""The one reader of prompt and training files.

A file is JSON Lines, or a JSON array of the same rows, in UTF-8, UTF-16 or UTF-32. A row is an
object with one of the keys in `FORMS`; if it has several, the first of those counts.
"""

import codecs
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError

MAX_FILE_BYTES = 1 << 30
MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 32
FORMS = ("token_ids", "input_ids", "messages", "conversations", "turns", "prompt", "text")

type Messages = list[dict[str, Any]]

_ROLES = {"human": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "bing", "bard", "model"), "assistant"
)
_TEMPLATE_KEYS = ("tool_calls", "tool_call_id", "name", "reasoning_content")
_UNLABELLED = -100
_GAP = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Prompt:
    """One row of a file.

    Attributes:
        content: A user's words, a chat, or token ids.
        line: Where the row starts, from 1.
        verbatim: `content` is a document or an already rendered chat, not a user's words.
        mask: For token ids, which of them training should predict.
    """

    content: str | Messages | list[int]
    category: str | None = None
    line: int = 0
    verbatim: bool = False
    mask: list[bool] | None = None


@dataclass(frozen=True)
class BadRow:
    line: int
    reason: str


def read_prompts(path: str | os.PathLike[str]) -> list[Prompt]:
    """Every row of a prompt file. Raises `SpecdecError`, with line and cause, at a bad one."""
    prompts = []
    for row in read_rows(path):
        if isinstance(row, BadRow):
            raise SpecdecError(f"{path}, line {row.line}: {row.reason}")
        if row.verbatim:
            raise SpecdecError(
                f"{path}, line {row.line}: plain text is for training;"
                ' write each prompt as a line like {"prompt": "..."}'
            )
        prompts.append(row)
    if not prompts:
        raise SpecdecError(f"{path} holds no prompts")
    return prompts


def read_rows(path: str | os.PathLike[str]) -> Iterator[Prompt | BadRow]:
    """Every row, good or bad. A `.txt` or `.md` file that is not JSON is one verbatim row."""
    text = _read_text(Path(path).expanduser())
    if Path(path).suffix.lower() in (".txt", ".md") and not re.match(r"\s*(\[\s*)?\{", text):
        if text.strip():
            yield Prompt(text, line=1, verbatim=True)
        return
    spans_lines = re.match(r"\s*(\[\s*[{\]]|[{[][ \t]*\n)", text)
    for line, source in _values(text, path) if spans_lines else enumerate(text.split("\n"), 1):
        # Joining files that each had a byte order mark leaves marks at the start of lines.
        if source := source.strip("\ufeff \t\x1a"):
            try:
                yield _row(_parse(source), line)
            except SpecdecError as error:
                yield BadRow(line, str(error))


def _read_text(path: Path) -> str:
    too_large = f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB"
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SpecdecError(too_large)
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise SpecdecError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise SpecdecError(too_large)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = codecs.decode(data[: error.start], encoding, "replace").count("\n") + 1
        raise SpecdecError(
            f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _values(text: str, path: object) -> Iterator[tuple[int, str]]:
    """The line and source of each row of an array, or of a run of indented objects."""
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if text[start] == "[":
        if text[end - 1] != "]":
            line = text.count("\n", 0, end) + 1
            raise SpecdecError(f"{path}, line {line}: the JSON array has no closing ]")
        start, end = start + 1, end - 1
    decoder, line, counted = json.JSONDecoder(strict=False), 1, 0
    while (gap := _GAP.match(text, start)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            start = decoder.raw_decode(text, counted)[1]
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", line)
            raise SpecdecError(f"{path}, line {where}: {_cause(error)}") from None
        yield line, text[counted:start]


def _parse(source: str) -> Any:
    if len(source) > MAX_ROW_CHARACTERS:
        raise SpecdecError(f"the row is longer than the limit of {MAX_ROW_CHARACTERS} characters")
    try:
        value = json.loads(source.removesuffix(","), strict=False)
    except (ValueError, RecursionError) as error:
        raise SpecdecError(_cause(error)) from None
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        parts = (part for x in inner if not isinstance(x, str | int | float | None) for part in x)
        if not (level := [part for part in parts if isinstance(part, dict | list)]):
            return value
    raise SpecdecError(_cause(RecursionError()))


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"nested deeper than the limit of {MAX_NESTING} levels"
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "not valid JSON (a number is too long)"


def _row(fields: Any, line: int) -> Prompt:
    if not isinstance(fields, dict):
        raise SpecdecError('a row must be an object, such as {"prompt": "..."}')
    form = next((form for form in FORMS if fields.get(form) is not None), None)
    if form is None:
        raise SpecdecError(f"the row has none of the keys {', '.join(FORMS)}")
    value = fields[form]
    category = None if fields.get("category") is None else str(fields["category"])
    if form in ("token_ids", "input_ids"):
        ids = _ids(value, form)
        mask = _mask(fields, len(ids))
        real = _flags(fields, "attention_mask", len(ids)) or [True] * len(ids)
        ids = _ids(list(compress(ids, real)), f"{form}, less its padding,")
        return Prompt(ids, category, line, mask=mask and list(compress(mask, real)))
    if form in ("messages", "conversations") or (form == "prompt" and isinstance(value, list)):
        return Prompt(_chat(value, form), category, line)
    if form == "turns":
        if not (isinstance(value, list) and value):
            raise SpecdecError("turns must be a list of at least one text")
        value = value[0]
    if not _text(value, form).strip():
        raise SpecdecError(f"{form} is empty")
    return Prompt(value, category, line, verbatim=form == "text")


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise SpecdecError(f"{what} must be text, got {json.dumps(value):.40}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise SpecdecError(f"{what} holds half of a surrogate pair") from None
    return value


def _ids(value: Any, what: str) -> list[int]:
    if not (isinstance(value, list) and value):
        raise SpecdecError(f"{what} must be a list of at least one id")
    for token in value:
        if type(token) is not int or not 0 <= token < 2**31:
            raise SpecdecError(f"{what} must hold whole numbers from 0, got {token!r:.40}")
    return value


def _mask(fields: dict[str, Any], length: int) -> list[bool] | None:
    """`loss_mask`, or else transformers' `labels`. Other kinds of label are an extra key."""
    labels = fields.get("labels")
    if fields.get("loss_mask") is None and isinstance(labels, list) and len(labels) == length:
        return [label != _UNLABELLED for label in labels]
    return _flags(fields, "loss_mask", length)


def _flags(fields: dict[str, Any], key: str, length: int) -> list[bool] | None:
    flags = fields.get(key)
    if flags is None:
        return None
    if not (isinstance(flags, list) and len(flags) == length and all(x in (0, 1) for x in flags)):
        raise SpecdecError(f"{key} must hold a 0 or 1 for each of the {length} ids")
    return [bool(x) for x in flags]


def _chat(value: Any, what: str) -> Messages:
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        raise SpecdecError(f"{what} must be a list of objects with a role and a content")
    chat = []
    for number, message in enumerate(value, 1):
        role = _text(message.get("role", message.get("from")), f"the role of message {number}")
        content = message.get("content", message.get("value"))
        extras = {key: message[key] for key in _TEMPLATE_KEYS if message.get(key)}
        if content is None and "tool_calls" in extras:
            content = ""
        if isinstance(content, list):  # the OpenAI API's parts
            parts = (part.get("text") if isinstance(part, dict) else part for part in content)
            content = "".join(_text(part, f"each part of message {number}") for part in parts)
        role, content = role.strip().lower(), _text(content, f"the content of message {number}")
        chat.append({"role": _ROLES.get(role, role), "content": content} | extras)
    if not any(message["role"] == "user" for message in chat):
        raise SpecdecError("the chat has no user message" if chat else "the chat is empty")
    return chat
