"""From the engine's updates to OpenAI's objects, whole or as a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import repeat
from typing import Any, ClassVar

from specdec.serve.bodies import Body, ChatBody, CompletionBody
from specdec.serve.messages import CallReader, Reader, TemplateReader
from specdec.serve.orders import Order, forced_functions
from specdec.serve.spelling import Spelling
from specdec.serve.worker import Update
from specdec.text.tokenizer import Tokenizer

type Json = dict[str, Any]

_IMPOSSIBLE = -9999.0
"""JSON has no infinity."""
_CONTINUING = bytes(range(0x80, 0xC0))
"""UTF-8's bytes that start no character."""


class Reply(ABC):
    """An order that is not streamed has one update a choice, so both forms are made alike."""

    _KINDS: ClassVar[tuple[str, str, str]]
    """Its id's prefix, its `object`, and that of a chunk."""

    def __init__(self, body: Body, order: Order, model: str, spelling: Spelling):
        self.order, self.streams_usage = order, body.stream_options.include_usage
        prefix, whole, chunk = self._KINDS
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": chunk if order.stream else whole,
            "created": int(time.time()),
            "model": model,
        }
        self._spelling, self._written, self._cached = spelling, 0, 0

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = [self._counted(x) for x in sorted(updates, key=lambda update: update.index)]
        return self.usage() | {"choices": choices}

    def chunk(self, update: Update) -> Json | None:
        choice = self._counted(update)
        return choice and self._head | {"choices": [choice]}

    def usage(self) -> Json:
        read = sum(map(len, self.order.prompts))
        counts = {
            "prompt_tokens": read,
            "completion_tokens": self._written,
            "total_tokens": read + self._written,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        return self._head | {"choices": [], "usage": counts}

    def _counted(self, update: Update) -> Json | None:
        self._written += len(update.token_ids)
        if update.result and update.index % self.order.n == 0:
            self._cached += update.result.cached_tokens
        return self._choice(update)

    @abstractmethod
    def _choice(self, update: Update) -> Json | None:
        """None if there is nothing to say yet."""


class CompletionReply(Reply):
    _KINDS = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, order: Order, model: str, spelling: Spelling):
        super().__init__(body, order, model, spelling)
        self._body, self._offsets = body, [0] * order.choices

    def _counted(self, update: Update) -> Json | None:
        if not self._body.max_tokens:  # the engine always writes one
            update.text, update.token_ids = "", []
        return super()._counted(update)

    def _choice(self, update: Update) -> Json | None:
        index, text, rows = update.index, update.text, []
        if self._body.echo and update.prompt_scores:
            given, ids = (x[index // self.order.n] for x in (self._body.prompt, self.order.prompts))
            echo = given if isinstance(given, str) else self._spelling.verbatim(ids)
            rows = self._rows(index, ids, *update.prompt_scores, echo)
            text, self._offsets[index] = echo + text, len(echo)
        rows += self._rows(index, update.token_ids, update.logprobs, update.top_logprobs)
        if not (text or rows or update.result):
            return None
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        scores = {name: [row[column] for row in rows] for column, name in enumerate(names)}
        reason = update.result and (
            update.result.finish_reason if self._body.max_tokens else "length"
        )
        return {
            "index": index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else scores,
            "finish_reason": reason,
        }

    def _rows(
        self,
        index: int,
        ids: Sequence[int],
        logprobs: Sequence[float | None],
        tops: Sequence[dict[int, float] | None],
        echo: str = "",
    ) -> list[tuple[str, float | None, dict[str, float] | None, int]]:
        if self._body.logprobs is None:
            return []
        rows, spelling = [], self._spelling
        for token, logprob, top in zip(ids, logprobs, tops or repeat(None), strict=False):
            text, offset, named = spelling.text(token), self._offsets[index], None
            if logprob is not None:
                logprob = max(logprob, _IMPOSSIBLE)
                # Likeliest last, in case two ids are spelled alike.
                ranked = reversed(((top or {}) | {token: logprob}).items())
                named = {spelling.text(other): max(x, _IMPOSSIBLE) for other, x in ranked}
                named = dict(reversed(named.items()))
            rows.append((text, logprob, named, offset))
            if token not in spelling.special or echo.startswith(text, offset):
                self._offsets[index] += len(spelling.data(token).translate(None, _CONTINUING))
        return rows


class ChatReply(Reply):
    _KINDS = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, body: ChatBody, order: Order, model: str, spelling: Spelling, tokenizer: Tokenizer
    ):
        super().__init__(body, order, model, spelling)
        self._body, self._unopened = body, set(range(order.n))
        self._readers = _readers(body, order.prompts[0], tokenizer, spelling)

    def _choice(self, update: Update) -> Json | None:
        index, reader = update.index, self._readers[update.index]
        message, scores = reader.read(update), self._scores(update) if self._body.logprobs else None
        if not (message or scores or update.result):
            return None
        if index in self._unopened:  # with the first text, as benchmarks time the first chunk
            self._unopened.remove(index)
            message = {"role": "assistant", "content": None if reader.calls else ""} | message
        for call in () if self.order.stream else message.get("tool_calls", ()):
            del call["index"]
        reason = update.result and update.result.finish_reason
        return {
            "index": index,
            "delta" if self.order.stream else "message": message,
            "logprobs": scores,
            "finish_reason": "tool_calls" if reason == "stop" and reader.calls else reason,
        }

    def _scores(self, update: Update) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text, data = self._spelling.text(token), self._spelling.data(token)
            return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

        rows = zip(
            update.token_ids, update.logprobs, update.top_logprobs or repeat({}), strict=False
        )
        content = [
            entry(token, top.get(token, logprob))  # the two may differ in their last bits
            | {"top_logprobs": [entry(*other) for other in top.items()]}
            for token, logprob, top in rows
        ]
        return {"content": content}


def _readers(
    body: ChatBody, prompt: list[int], tokenizer: Tokenizer, spelling: Spelling
) -> list[Reader]:
    if forced_functions(body):
        return [CallReader() for _ in range(body.n)]
    if body.constraint or not getattr(tokenizer.inner, "response_template", None):
        return [Reader() for _ in range(body.n)]
    prefix = spelling.verbatim(prompt)  # A chat template may have opened the reasoning.
    try:
        start = tokenizer.inner.get_response_parser
        parsers = [start(prefix=prefix, tools=body.tools) for _ in range(body.n)]
    except ValueError:  # the message to continue is not in the format
        return [Reader() for _ in range(body.n)]
    parallel = body.parallel_tool_calls
    return [TemplateReader(tokenizer, spelling, prompt, parser, parallel) for parser in parsers]
