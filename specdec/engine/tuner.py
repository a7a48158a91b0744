"""`draft_tokens="auto"`: which of a few compiled lengths gives the most tokens a second.

A length is chosen before its call is sent, from what earlier calls output and how long they took.
It never depends on a draft that is yet to be judged, or that was not, and so sampling stays exact.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from specdec.drafters.base import Drafter
from specdec.round.start import resolve_draft_tokens

_LADDER = 0, 1, 2, 3, 5, 7, 11, 15
_LONGEST = 7
"""For a drafter with no limit of its own."""
_MEMORY = 512
"""The rounds over which acceptance is remembered."""
_SAMPLES = 3
"""Of each cost. Any one may have been disturbed."""
_TRYING = 0.01
"""The share of time that may be lost to trying other lengths again."""
_PAUSE_SECONDS, _MOST_PAUSE = 0.012, 3
"""About what is lost because a trial's calls overlap with nothing, and the most, in calls."""


def draft_lengths(drafter: Drafter, wanted: int | Literal["auto"] | None) -> tuple[int, ...]:
    """The lengths that an engine may run, shortest first."""
    if wanted != "auto":
        return (resolve_draft_tokens(drafter, wanted),)
    usual, most = resolve_draft_tokens(drafter, None), drafter.max_draft_tokens
    longest = max(usual, _LONGEST) if most is None else most
    return tuple(sorted({usual, longest, *(n for n in _LADDER if n < longest)}))


class Plan(NamedTuple):
    length: int
    timed: bool
    """Whether the call should run alone, and its time be reported."""


@dataclass
class _Trial:
    """Calls of two lengths in turn: best, rival, best."""

    best: int
    rival: int
    cold: bool
    """A program's first run is slow, so a new rival's trial starts with a turn that is dropped."""
    seconds: list[float] = field(default_factory=list)

    @property
    def next(self) -> int:
        return self.rival if len(self.seconds) % 2 else self.best

    @property
    def ratios(self) -> list[float]:
        """Of the rival's time to the best's, once all the calls are in. A new rival has two."""
        times = self.seconds[2 * self.cold :]
        if len(times) < 3 + 2 * self.cold:
            return []
        return [2 * times[i] / (times[i - 1] + times[i + 1]) for i in range(1, len(times), 2)]


class Tuner:
    """Climbs from the usual length to the best, and goes on trying its rivals now and then.

    A call's time also depends on its contexts, which change. So a rival is timed between two calls
    of the best length, and only the ratio is kept. Each kind of call has its own ratios.
    """

    def __init__(self, drafter: Drafter, wanted: int | Literal["auto"] | None):
        self.lengths = draft_lengths(drafter, wanted)
        self._usual = resolve_draft_tokens(drafter, None)
        self._costs: dict[Hashable, dict[int, deque[float]]] = defaultdict(dict)
        self._trials: dict[Hashable, _Trial] = {}
        self._savings = dict.fromkeys(self.lengths, 0.0)
        self._reached, self._kept = np.zeros((2, self.lengths[-1]))
        self._tokens = self._idle = self._pause = 0.0

    def plan(self, kind: Hashable, asked: Sequence[int | None]) -> Plan:
        """A call is as long as any of its requests `asked` for."""
        least = max((n for n in asked if n is not None), default=0)
        allowed = [n for n in self.lengths if n >= least]
        if len(allowed) == 1 or None not in asked:
            return Plan(allowed[0], timed=False)
        if (trial := self._trials.pop(kind, None)) and min(trial.best, trial.rival) >= least:
            self._trials[kind] = trial
            return Plan(trial.next, timed=True)

        costs, usual = self._costs[kind], max(self._usual, allowed[0])
        if not costs:
            costs[usual] = deque([1.0], _SAMPLES)
        prices = {n: self._rounds_a_token(n) * median_low(costs[n]) for n in costs}
        best = min((n for n in allowed if n in prices), key=prices.__getitem__, default=None)
        if best is None:  # Requests' own lengths rule out all that could be compared with.
            return Plan(usual, timed=False)

        # Drafting has a cost of its own, so no drafts can win though one draft loses to several.
        place = allowed.index(best)
        near = {*allowed[max(place - 1, 0) : place + 2], allowed[0] if place else usual}
        for rival in (rivals := sorted(near - {best}, key=lambda n: abs(n - best))):
            self._savings[rival] += _TRYING / len(rivals)
            # A great loss may be a wrong one, and must not put off the next trial for ever.
            loss = min(prices.get(rival, 0) / prices[best] - 1, 1)
            if rival not in costs or self._savings[rival] >= loss + self._pause:
                self._savings[rival] = 0
                self._trials[kind] = _Trial(best, rival, cold=rival not in costs)
                return self.plan(kind, asked)
        return Plan(best, timed=False)

    def note_time(self, kind: Hashable, seconds_a_round: float, rounds: int) -> None:
        trial, costs = self._trials[kind], self._costs[kind]
        self._pause = min(_PAUSE_SECONDS / (seconds_a_round * rounds), _MOST_PAUSE)
        trial.seconds.append(seconds_a_round)
        if ratios := trial.ratios:
            samples = costs.setdefault(trial.rival, deque(maxlen=_SAMPLES))
            samples.extend(median_low(costs[trial.best]) * ratio for ratio in ratios)
            del self._trials[kind]

    def note_output(self, length: int, added: Int[np.ndarray, "rows rounds"], queued: bool) -> None:
        """Takes the tokens that each round of a call added, in rows with no length set.

        A row that stands idle costs time only if other requests are `queued`.
        """
        added = added[:, added.any(axis=0)]
        fading, counts = (1 - 1 / _MEMORY) ** added.shape[1], added.reshape(-1, 1)
        drafts = np.arange(len(self._kept))
        self._reached = fading * self._reached + (counts > drafts).sum(axis=0) * (drafts < length)
        self._kept = fading * self._kept + (counts > drafts + 1).sum(axis=0)
        self._tokens = fading * self._tokens + counts.sum()
        self._idle = fading * self._idle + queued * (counts == 0).sum()

    def _rounds_a_token(self, length: int) -> float:
        """A draft that was seldom reached is taken to fare like the one before it.

        A request that ends leaves its row idle for some rounds, whatever the length.
        """
        tokens, survival, chance = 1.0, 1.0, 0.7
        for kept, reached in zip(self._kept[:length], self._reached, strict=False):
            chance = (kept + chance) / (reached + 1)
            survival *= chance
            tokens += survival
        return 1 / tokens + self._idle / max(self._tokens, 1)


def agreed(seconds: float, everywhere: jax.sharding.Sharding) -> float:
    """The longest that any host of a mesh measured, since all must choose the same length."""
    if everywhere.is_fully_addressable:
        return seconds
    assert isinstance(everywhere, jax.NamedSharding)
    mesh, own = everywhere.mesh, np.array([seconds], np.float32)
    each = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    return float(jax.make_array_from_callback((mesh.size,), each, lambda _: own).max())
