"""A request as the host tracks it."""

import math
from dataclasses import dataclass, field
from typing import Any

from specdec.engine.handoff import Handoff
from specdec.engine.log import Log
from specdec.engine.result import FinishReason, Result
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


@dataclass(eq=False)
class Request:
    """A prompt and its output so far. It outlives preemption; its place on the device does not.

    Attributes:
        tokens: The prompt, then the output.
        keys: The prefix-cache keys of its pages, as far as they were needed.
        handoff: Another engine's prefill, until this one has taken it in. Or, if `prefill_only`,
            what this engine made.
        policy_state: As of its newest token, so that it can resume.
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
    logprobs: list[float] = field(default_factory=list)
    log: Log = field(default_factory=Log)
    keys: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None
    policy_state: Any = None
    finish_reason: FinishReason | None = None
    fault: str | None = None

    def __post_init__(self) -> None:
        self.prompt_length, self.max_length = len(self.tokens), int(self.settings.max_length)
        ends = self.params.stop, self.params.min_new_tokens
        self._stream = TextStream(self.tokenizer, self.tokens, *ends) if self.tokenizer else None

    @property
    def length(self) -> int:
        """Tokens that belong in the cache: the whole prompt, and all of the output but its last."""
        return max(self.prompt_length, len(self.tokens) - 1)

    @property
    def text(self) -> str:
        if self._stream is None:
            return ""
        if not self.fault:
            self._stream.update(self.output, final=self.finish_reason is not None)
        return self._stream.text

    def append(self, tokens: list[int], logprobs: list[float], status: int) -> None:
        """Takes new tokens, up to any that completes a stop string."""
        before, self.finish_reason = len(self.output), _REASONS.get(status)
        if self._stream is None or not self.params.stop:
            self.output += tokens
        else:
            for token in tokens:
                self.output.append(token)
                self._stream.update(self.output)
                if self._stream.stopped:
                    self.finish_reason = "stop"
                    break
        count = len(self.output) - before
        self.tokens += tokens[:count]
        self.logprobs += logprobs[:count]

    def fail(self, error: Exception) -> None:
        """Ends it. Its text may be what failed, so that stays as it is."""
        self.finish_reason, self.fault = "error", f"{type(error).__name__}: {error}"
        self.logprobs += [math.nan] * (len(self.output) - len(self.logprobs))

    def result(self) -> Result:
        assert self.finish_reason is not None
        return Result(
            token_ids=self.output,
            text=self.text,
            finish_reason=self.finish_reason,
            cached_tokens=self.cached_tokens or 0,
            prompt_token_ids=self.tokens[: self.prompt_length],
            logprobs=self.logprobs,
            error=(self.fault or _NAN) if self.finish_reason == "error" else None,
            _log=self.log,
            _tokenizer=self.tokenizer,
            _draft_tokens=self.draft_tokens,
        )
