"""What happened to requests in one step of an engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from specdec.engine.logprobs import TopLogprobs

type Kind = Literal["admitted", "emitted", "preempted", "finished"]


class Event[J](NamedTuple):
    """One thing that happened to a `job`. If it emitted tokens, the rest is about those.

    >>> Event("emitted", "a job", [4, 2]).token_ids
    [4, 2]
    """

    kind: Kind
    job: J
    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    top_logprobs: Sequence[TopLogprobs] = ()


@dataclass(frozen=True)
class Events[J]:
    """Iterate it for a step's events, in order. It is false once nothing is left to happen or tell.

    >>> last, idle = Events([Event("finished", "a job")], unfinished=0), Events([], unfinished=0)
    >>> [event.kind for event in last], bool(last), bool(idle)
    (['finished'], True, False)
    """

    happened: Sequence[Event[J]]
    unfinished: int

    def __iter__(self) -> Iterator[Event[J]]:
        return iter(self.happened)

    def __bool__(self) -> bool:
        return bool(self.unfinished or self.happened)
