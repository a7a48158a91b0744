"""A request's log-probabilities as the host keeps them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from specdec.policy.logprobs import Details, Scores, Top
from specdec.policy.params import SamplingParams

type TopLogprobs = dict[int, float]
"""From the likeliest ids, in order, to their log-probabilities."""


@dataclass(slots=True)
class Logprobs:
    """Three lists for its output, and two for what its prefill scored. Most stay empty."""

    raw: list[float] = field(default_factory=list)
    sampled: list[float] = field(default_factory=list)
    top: list[TopLogprobs] = field(default_factory=list)
    scored: list[float] = field(default_factory=list)
    scored_top: list[TopLogprobs] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """JSON has made text of the ids."""
        own = cls(**fields)
        for tops in own.top, own.scored_top:
            tops[:] = [{int(token): x for token, x in top.items()} for top in tops]
        return own

    def detail(self, details: Details, params: SamplingParams) -> None:
        """Takes what `params` asks for."""
        self.sampled = details.sampled.tolist() if params.sampled_logprobs else []
        self.top = _as_dicts(details.top, params.top_logprobs)

    def extend(self, new: Self, count: int) -> None:
        """Adds the first `count` of the output in `new`."""
        self.raw += new.raw[:count]
        self.sampled += new.sampled[:count]
        self.top += new.top[:count]

    def score(self, index: int, scores: Scores, top: int) -> None:
        """Replaces what was scored from `index` on."""
        self.scored[index:] = scores.logprobs.tolist()
        self.scored_top[index:] = _as_dicts(scores.top, top)


def _as_dicts(top: Top, count: int) -> list[TopLogprobs]:
    if not count:
        return []
    rows = zip(top.ids[:, :count].tolist(), top.logprobs[:, :count].tolist(), strict=True)
    return [{i: x for i, x in zip(*row, strict=True) if x > -math.inf} for row in rows]
