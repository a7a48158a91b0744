"""From what a model writes to a message's content, reasoning and tool calls, as it comes."""

import json
import re
import uuid
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from specdec.serve.spelling import Spelling
from specdec.serve.worker import Update
from specdec.text.stream import TextStream
from specdec.text.tokenizer import Tokenizer

type Delta = dict[str, Any]
"""More of a message: text to append to `content` or `reasoning_content`, and whole `tool_calls`."""

_TEXTS = {"content": "content"} | dict.fromkeys(
    ("reasoning_content", "reasoning", "thinking"), "reasoning_content"
)
"""A response template's fields, and a message's."""


class Reader:
    """For a model with no known format: all that it writes is content."""

    calls = 0

    def read(self, update: Update) -> Delta:
        return {"content": update.text} if update.text else {}

    def _call(self, function: dict[str, Any]) -> dict[str, Any]:
        name, arguments = function["name"], function.get("arguments", {})
        if not isinstance(name, str):
            raise TypeError("a tool's name is text")
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        self.calls += 1
        head = {"index": self.calls - 1, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        return head | {"function": {"name": name, "arguments": arguments}}


class CallReader(Reader):
    """For an answer that a schema made one call. If that is cut short, it is content."""

    _text = ""

    def read(self, update: Update) -> Delta:
        self._text += update.text
        if update.result is None:
            return {}
        try:
            return {"tool_calls": [self._call(json.loads(self._text))]}
        except (ValueError, RecursionError):
            return {"content": self._text}


class TemplateReader(Reader):
    """Follows the tokenizer's `response_template`. From where that fails, the rest is content."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        spelling: Spelling,
        prompt: list[int],
        parser: Any,
        parallel_calls: bool,
    ):
        self._pieces = _Pieces(TextStream(tokenizer, prompt), spelling.special)
        self._parser, self._parallel_calls = parser, parallel_calls
        self._unread = ""
        """What the parser was given and has not given back."""
        self._spaces = defaultdict[str, str](str)
        """Held back, since white space around a field belongs to the format."""
        self._begun = {
            _TEXTS.get(event["field"])
            for event in parser.initial_events
            if event.get("text", "").strip()
        }

    def read(self, update: Update) -> Delta:
        delta: Delta = {}
        for piece in self._pieces.of(update):
            self._feed(piece, delta)
        if update.result:
            self._feed(None, delta)
        return delta

    def _feed(self, piece: str | None, delta: Delta) -> None:
        """None is the end."""
        self._unread += piece or ""
        if self._parser:
            try:
                events = self._parser.finalize()[1] if piece is None else self._parser.feed(piece)
                for event in events:
                    self._take(event, delta)
                if events and events[-1]["type"] == "region_close":
                    self._unread = ""
            except Exception:  # A model may write anything, and a parser raise anything at it.
                self._parser = None
        if not self._parser:
            self._write("content", self._unread, delta)
            self._unread = ""

    def _take(self, event: dict[str, Any], delta: Delta) -> None:
        if event["type"] == "region_chunk" and event["field"] in _TEXTS:
            self._unread = self._unread.partition(event["text"])[2]
            self._write(_TEXTS[event["field"]], event["text"], delta)
        elif event["type"] == "region_close" and event["field"] == "tool_calls":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                if self._parallel_calls or not self.calls:
                    whole = self._call(call.get("function", call))
                    delta.setdefault("tool_calls", []).append(whole)

    def _write(self, field: str, text: str, delta: Delta) -> None:
        text = self._spaces[field] + self._pieces.unmarked(text)
        text = text if field in self._begun else text.lstrip()
        words = text.rstrip()
        self._spaces[field] = text[len(words) :]
        if words:
            self._begun.add(field)
            delta[field] = delta.get(field, "") + words


class _Pieces:
    """An output's text a token at a time, with its special tokens put back: formats use them.

    The text is the engine's, which is cut at a stop string and lags where one may be starting.
    """

    def __init__(self, unstopped: TextStream, special: dict[int, str]):
        self._unstopped, self._special = unstopped, special
        self._ids: list[int] = []
        self._ends: deque[tuple[int, str]] = deque()
        self._text, self._given = "", 0
        self._marks: set[str] = set()

    def of(self, update: Update) -> Iterator[str]:
        for token in update.token_ids:
            self._ids.append(token)
            self._unstopped.update(self._ids)
            self._ends.append((len(self._unstopped.text), self._special.get(token, "")))
        self._text += update.text
        while self._ends and self._ends[0][0] <= len(self._text):
            end, mark = self._ends.popleft()
            self._marks.add(mark)
            yield self._text[self._given : end] + mark
            self._given = end
        if update.result:
            yield self._text[self._given :]

    def unmarked(self, text: str) -> str:
        """Without the special tokens that were put back."""
        return re.sub("|".join(map(re.escape, self._marks - {""})), "", text)
