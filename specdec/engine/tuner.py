"""`draft_tokens="auto"`: which of a few compiled lengths gives the most tokens a second.

A length is chosen before its call is sent, from what earlier calls output and how long they took.
It never depends on a draft that is yet to be judged, or that was not, and so sampling stays exact.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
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
_TRYING = 0.01
"""The share of time that may be lost to trying other lengths again."""
_PAUSE = 0.2
"""About what it costs, in calls, that two are timed and so overlap with nothing."""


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


class Tuner:
    """Climbs from the usual length to the best, and goes on trying its rivals now and then.

    A length is compiled and timed only once it is a rival of the best, for each kind of call.
    """

    def __init__(self, drafter: Drafter, wanted: int | Literal["auto"] | None):
        self.lengths = draft_lengths(drafter, wanted)
        self._usual = resolve_draft_tokens(drafter, None)
        self._seconds: dict[tuple[Hashable, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES)
        )
        self._reached, self._kept = np.zeros((2, self.lengths[-1]))
        self._tokens = self._idle = 0.0
        self._savings, self._tried = dict.fromkeys(self.lengths, 0.0), False

    def plan(self, kind: Hashable, asked: Sequence[int | None]) -> Plan:
        """A call is as long as any request `asked` for. Each `kind` has its own costs."""
        least = max((n for n in asked if n is not None), default=0)
        allowed = [n for n in self.lengths if n >= least]
        if len(allowed) == 1 or None not in asked:
            return Plan(allowed[0], timed=False)

        # A program's first run is slow, and any other may be disturbed: the least time counts.
        usual = max(self._usual, allowed[0])
        known = [n for n in allowed if len(self._seconds[kind, n]) == _SAMPLES]
        best = min(known, key=lambda n: self._seconds_a_token(kind, n), default=usual)
        place = allowed.index(best)
        # Drafting has a cost of its own, so no drafts can win though one draft loses to several.
        ends = allowed[0] if place else usual
        rivals = list(dict.fromkeys([best, *allowed[max(place - 1, 0) : place + 2], ends]))
        if unknown := [n for n in rivals if n not in known]:
            return Plan(unknown[0], timed=True)

        for rival in rivals[1:]:
            self._savings[rival] += _TRYING / len(rivals[1:])
            loss = self._seconds_a_token(kind, rival) / self._seconds_a_token(kind, best) - 1
            if self._savings[rival] >= min(loss, 1) + _PAUSE:  # a great loss may be a wrong one
                self._savings[rival], self._tried = 0, True
                return Plan(rival, timed=True)
        # Costs drift as contexts grow, so the best is timed after each rival that is.
        timed, self._tried = self._tried, False
        return Plan(best, timed)

    def note_time(self, kind: Hashable, length: int, seconds_a_round: float) -> None:
        self._seconds[kind, length].append(seconds_a_round)

    def note_output(self, length: int, added: Int[np.ndarray, "requests rounds"]) -> None:
        """Takes the tokens that each round of a call added, to requests with no length set."""
        added = added[added.any(axis=1)][:, added.any(axis=0)]
        fading, counts = (1 - 1 / _MEMORY) ** added.shape[1], added.reshape(-1, 1)
        drafts = np.arange(len(self._kept))
        self._reached = fading * self._reached + (counts > drafts).sum(axis=0) * (drafts < length)
        self._kept = fading * self._kept + (counts > drafts + 1).sum(axis=0)
        self._tokens = fading * self._tokens + counts.sum()
        self._idle = fading * self._idle + (counts == 0).sum()

    def _seconds_a_token(self, kind: Hashable, length: int) -> float:
        """A request that ends leaves its row idle until the call does, whatever the length."""
        rounds = 1 / self._acceptance_length(length) + self._idle / max(self._tokens, 1)
        return rounds * min(self._seconds[kind, length])

    def _acceptance_length(self, length: int) -> float:
        """A draft that was seldom reached is taken to fare like the one before it."""
        total, survival, chance = 1.0, 1.0, 0.7
        for kept, reached in zip(self._kept[:length], self._reached, strict=False):
            chance = (kept + chance) / (reached + 1)
            survival *= chance
            total += survival
        return total


def agreed(seconds: float, everywhere: jax.sharding.Sharding) -> float:
    """The longest that any host of a mesh measured, since all must choose the same length."""
    if everywhere.is_fully_addressable:
        return seconds
    assert isinstance(everywhere, jax.NamedSharding)
    mesh, own = everywhere.mesh, np.array([seconds], np.float32)
    each = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    return float(jax.make_array_from_callback((mesh.size,), each, lambda _: own).max())
