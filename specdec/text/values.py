"""Checks of the values in a row or a call, whose messages name what is wrong."""

import json
from typing import Any

from specdec.errors import SpecdecError

MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 32


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise SpecdecError(f"{what} must be text, got {value!r:.40}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise SpecdecError(f"{what} is not valid Unicode: it has half a surrogate pair") from None
    return value


def check_size(characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise SpecdecError(f"the row is longer than the limit of {MAX_ROW_CHARACTERS} characters")


def parsed(source: str) -> Any:
    """The value of some JSON."""
    check_size(len(source))
    try:
        value = json.loads(source, strict=False)
    except (ValueError, RecursionError) as error:
        raise SpecdecError(json_fault(error)) from None
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        parts = (part for x in inner if not isinstance(x, str | int | float | None) for part in x)
        if not (level := [part for part in parts if isinstance(part, dict | list)]):
            return value
    raise SpecdecError(json_fault(RecursionError()))


def unpacked(value: Any, what: str) -> Any:
    """A list or an object, which tables and many data sets hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parsed(value) if value.strip() else None
    except SpecdecError as error:
        raise SpecdecError(f"{what}: {error}") from None


def json_fault(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"nested deeper than the limit of {MAX_NESTING} levels"
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "not valid JSON (a number is too long)"
