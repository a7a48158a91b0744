"""What a finished request gives back."""

import html
import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Literal

from specdec.engine.log import Log
from specdec.engine.logprobs import TopLogprobs
from specdec.engine.metrics import Round, acceptance_length
from specdec.errors import SpecdecError
from specdec.text.stream import TextStream
from specdec.text.tokenizer import Tokenizer

type FinishReason = Literal["stop", "length", "cancelled", "error"]

_COLOURS = {"first": "#9993", "drafted": "#2a64", "corrected": "#e545", "bonus": "#48f5"}


@dataclass(frozen=True, kw_only=True)
class Result:
    """One request's output. A notebook shows its text, coloured by where each token came from.

    Attributes:
        token_ids: The new tokens, EOS included.
        text: What those tokens add to the prompt's text. Empty if the model has no tokenizer.
        logprobs: Of each new token under the target, before penalties, temperature and cut-offs.
        sampled_logprobs: After those and the policy, so 0 if greedy. Empty unless asked for, as
            are the next three.
        top_logprobs: For each new token, the likeliest ids with their `logprobs`, in order.
        prompt_logprobs: Of each prompt token. The first has None.
        prompt_top_logprobs: The same for `top_logprobs`.
        weight_versions: For each new token, the `Engine.weight_version` that drew it.
        cached_tokens: Prompt tokens that the prefix cache supplied.
        error: The cause, if `finish_reason` is "error".

    >>> from specdec import Engine, NGram, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> (result,) = engine.generate([[1, 2, 3]], max_new_tokens=4)
    >>> result.prompt_token_ids, len(result.logprobs), result.origins[0]
    ([1, 2, 3], 4, 'first')
    """

    token_ids: list[int]
    text: str
    finish_reason: FinishReason
    cached_tokens: int
    prompt_token_ids: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    sampled_logprobs: list[float] = field(default_factory=list, repr=False)
    top_logprobs: list[TopLogprobs] = field(default_factory=list, repr=False)
    prompt_logprobs: list[float | None] = field(default_factory=list, repr=False)
    prompt_top_logprobs: list[TopLogprobs | None] = field(default_factory=list, repr=False)
    weight_versions: list[int] = field(default_factory=list, repr=False, compare=False)
    error: str | None = None
    _log: Log = field(repr=False, compare=False)
    _tokenizer: Tokenizer | None = field(default=None, repr=False, compare=False)
    _draft_tokens: int = field(repr=False, compare=False)

    @cached_property
    def trace(self) -> list[Round]:
        return self._log.rounds(len(self.token_ids))

    @property
    def acceptance_length(self) -> float:
        return acceptance_length(self.trace)

    @property
    def origins(self) -> list[str]:
        """For each token: "first", "drafted", "corrected" (a draft was wrong) or "bonus"."""
        origins = ["first"] * min(len(self.token_ids), 1)
        for one in self.trace:
            deepest = min(len(one.drafted), self._draft_tokens)  # a tree has more drafts than depth
            own = "corrected" if one.accepted < deepest else "bonus"
            origins += ["drafted"] * one.accepted + [own] * (one.added - one.accepted)
        return origins

    def _repr_html_(self) -> str:
        def span(origin: str, text: str) -> str:
            return f'<span style="background:{_COLOURS[origin]}">{html.escape(text)}</span>'

        stream = TextStream(self._tokenizer, self.prompt_token_ids) if self._tokenizer else None
        spans, start, shown = [], 0, 0
        for origin, run in groupby(self.origins):
            end = start + len(list(run))
            if stream is None:
                spans.append(span(origin, "".join(f"{i} " for i in self.token_ids[start:end])))
            else:
                stream.update(self.token_ids[:end], final=end == len(self.token_ids))
                spans.append(span(origin, self.text[shown : len(stream.text)]))
                shown = len(stream.text)
            start = end
        legend = " ".join(span(origin, origin) for origin in _COLOURS)
        return (
            f'<div style="white-space:pre-wrap">{"".join(spans)}</div>'
            f"<p><small>{legend} · acceptance length {self.acceptance_length:.2f}</small></p>"
        )


@dataclass(frozen=True, kw_only=True)
class Score:
    """How likely the target finds one continuation of a prompt.

    Attributes:
        token_ids: The continuation.
        logprobs: Of each of its tokens, given all before it.
        top_logprobs: The likeliest ids at each of their places, if those were asked for.
        greedy: Whether each token is the likeliest.
        cached_tokens: Prompt tokens that the prefix cache supplied.

    >>> from specdec import Engine, testing
    >>> engine = Engine(testing.tiny_target(), batch_size=1, greedy_only=True)
    >>> (score,) = engine.score([[1, 2, 3]], [[4, 5]])
    >>> len(score.logprobs), score.total < 0
    (2, True)
    """

    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs] = field(repr=False)
    greedy: bool
    cached_tokens: int

    @property
    def total(self) -> float:
        """The log-probability of the whole continuation."""
        return math.fsum(self.logprobs)


def sound(results: list[Result]) -> list[Result]:
    """The results, unless a request failed."""
    for number, result in enumerate(results, 1):
        if result.error:
            raise SpecdecError(f"prompt {number}: {result.error}")
    return results
