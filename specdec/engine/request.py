"""A request as the host tracks it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from specdec.engine.grammars import explained
from specdec.engine.handoff import Handoff
from specdec.engine.log import Log
from specdec.engine.logprobs import Logprobs, TopLogprobs
from specdec.engine.programs import Extras
from specdec.engine.result import FinishReason, Result, Score
from specdec.policy.constrained import Parser
from specdec.policy.params import SamplingParams
from specdec.policy.settings import Settings
from specdec.round.state import Status
from specdec.text.stream import TextStream
from specdec.text.tokenizer import Tokenizer

_REASONS: dict[int, FinishReason] = {
    Status.STOP: "stop",
    Status.LENGTH: "length",
    Status.ERROR: "error",
}
_NAN = "the target's logits held NaN or no finite value"


class Scored(NamedTuple):
    """Tokens whose log-probabilities a prefill finds. The row at position `start` has the first."""

    start: int = 0
    token_ids: Sequence[int] = ()


@dataclass(eq=False)
class Request:
    """A prompt and its output so far. It outlives preemption; its place on the device does not.

    Attributes:
        tokens: The prompt, then the output.
        keys: The prefix-cache keys of its pages, as far as they were needed.
        handoff: Another engine's prefill, until this one has taken it in. Or, if `prefill_only`,
            what this engine made.
        policy_state: As of its newest token, so that it can resume.
        matcher: At the start of its grammar, if it has one.
        parser: Its place in that grammar, while it is on the device.
        fault: Why it failed on the host.
    """

    tokens: list[int]
    params: SamplingParams
    settings: Settings
    tokenizer: Tokenizer | None
    draft_tokens: int
    handoff: Handoff | None = None
    prefill_only: bool = False
    output: list[int] = field(default_factory=list)
    logprobs: Logprobs = field(default_factory=Logprobs)
    weight_versions: list[int] = field(default_factory=list)
    scored: Scored = field(default_factory=Scored)
    log: Log = field(default_factory=Log)
    keys: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None
    policy_state: Any = None
    matcher: Any = None
    parser: Parser | None = None
    finish_reason: FinishReason | None = None
    fault: str | None = None

    def __post_init__(self) -> None:
        self.prompt_length, self.max_length = len(self.tokens), int(self.settings.max_length)
        self.extras = Extras.of(self.params)
        if self.params.prompt_logprobs:
            self.scored = Scored(0, self.tokens[1:])
        ends = self.params.stop, self.params.min_new_tokens
        self._stream = TextStream(self.tokenizer, self.tokens, *ends) if self.tokenizer else None

    @property
    def length(self) -> int:
        """Tokens that belong in the cache: the whole prompt, and all of the output but its last."""
        return max(self.prompt_length, len(self.tokens) - 1)

    @property
    def decodes(self) -> bool:
        """Whether rounds may follow its prefill."""
        return not self.prefill_only and self.length + 1 < self.max_length

    @property
    def unscored(self) -> Scored:
        """All is scored by the time of the first token. A prefill that is cut short starts over."""
        return Scored() if self.output else self.scored

    @property
    def reusable(self) -> int:
        """Tokens that the prefix cache may supply, which keeps their entries but not their states.

        The drafter needs the last token's state, and scoring that of each row which it reads.
        """
        start, ids = self.unscored
        return start if ids else self.length - 1

    @property
    def text(self) -> str:
        if self._stream is None:
            return ""
        if not self.fault:
            self._stream.update(self.output, final=self.finish_reason is not None)
        return self._stream.text

    @property
    def prompt_logprobs(self) -> list[float | None]:
        return [None, *self.logprobs.scored] if self.params.prompt_logprobs else []

    @property
    def prompt_top_logprobs(self) -> list[TopLogprobs | None]:
        wanted = self.params.prompt_logprobs and self.params.top_logprobs
        return [None, *self.logprobs.scored_top] if wanted else []

    def start_parsing(self) -> None:
        """Afresh for each stay on the device, whose last calls may have gone unread."""
        if self.matcher is not None:
            self.parser = Parser(self.matcher.deep_copy(), self.output, len(self.tokens))
            self.settings = self.settings.replace(parser=np.int32(self.parser.number))

    def append(self, tokens: list[int], logprobs: Logprobs, status: int, version: int) -> None:
        """Takes new tokens, up to any that completes a stop string."""
        before, self.finish_reason = len(self.output), _REASONS.get(status)
        if status == Status.ERROR and self.parser and self.parser.error:
            self.fault = f"the grammar failed: {explained(self.parser.error)}"
        try:
            self._output(tokens)
        finally:
            count = len(self.output) - before
            self.tokens += tokens[:count]
            self.logprobs.extend(logprobs, count)
            self.weight_versions += [version] * count

    def fail(self, error: Exception) -> None:
        """Ends it. Its text may be what failed, so that stays as it is."""
        self.finish_reason, self.fault = "error", f"{type(error).__name__}: {error}"

    def result(self) -> Result:
        assert self.finish_reason is not None
        return Result(
            token_ids=self.output,
            text=self.text,
            finish_reason=self.finish_reason,
            cached_tokens=self.cached_tokens or 0,
            prompt_token_ids=self.tokens[: self.prompt_length],
            logprobs=self.logprobs.raw,
            sampled_logprobs=self.logprobs.sampled,
            top_logprobs=self.logprobs.top,
            prompt_logprobs=self.prompt_logprobs,
            prompt_top_logprobs=self.prompt_top_logprobs,
            weight_versions=self.weight_versions,
            error=(self.fault or _NAN) if self.finish_reason == "error" else None,
            _log=self.log,
            _tokenizer=self.tokenizer,
            _draft_tokens=self.draft_tokens,
        )

    def score(self, *, with_top: bool) -> Score:
        own, best = self.logprobs.scored, self.logprobs.scored_top
        return Score(
            token_ids=list(self.scored.token_ids),
            logprobs=own,
            top_logprobs=best if with_top else [],
            greedy=all(x >= max(top.values()) for x, top in zip(own, best, strict=True)),
            cached_tokens=self.cached_tokens or 0,
        )

    def _output(self, tokens: list[int]) -> None:
        if self._stream is None or not self.params.stop:
            self.output += tokens
            return
        for token in tokens:
            self.output.append(token)
            self._stream.update(self.output)
            if self._stream.stopped:
                self.finish_reason = "stop"
                return
