"""The loop of the one thread that uses the engine."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import jax

from specdec.engine import Engine, Job, Result
from specdec.engine.events import Event
from specdec.serve.counters import Counters
from specdec.serve.errors import Failure
from specdec.serve.orders import Order


@dataclass
class Update:
    """What one choice has gained. The last has its `result`.

    Attributes:
        prompt_scores: With the first update, the prompt's log-probabilities and their alternatives.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_scores: tuple[list[float | None], list[dict[int, float] | None]] | None = None
    result: Result | None = None


@dataclass(frozen=True)
class Mail:
    """All that can change the engine's course. Each order has a number, which is never reused."""

    orders: dict[int, Order] = field(default_factory=dict)
    cancelled: list[int] = field(default_factory=list)
    last: bool = False


type News = list[tuple[int, Update | Failure | None]]
"""For orders, by number. None says that one has passed the engine's checks."""


@dataclass
class _Choice:
    number: int
    update: Update
    """Since the last that was reported."""
    shown: int = 0
    begun: bool = False


class Worker:
    def __init__(self, engine: Engine, counters: Counters):
        self._engine, self._counters = engine, counters
        self._waiting: dict[int, Order] = {}
        self._running: dict[int, tuple[Order, list[Job]]] = {}
        self._choices: dict[Job, _Choice] = {}
        self._unproven: set[int] = set()
        """Running orders that have no token yet."""
        self._suspects: dict[int, Order] = {}
        """After a fault they start one at a time, to find out whose it was."""
        self._news: News = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._suspects or self._running)

    def step(self, mail: Mail) -> News:
        self._waiting |= mail.orders
        for number in mail.cancelled:
            self._drop(number)
        if not self._suspects:
            for number in list(self._waiting):
                self._start(number, self._waiting.pop(number))
        elif not self._unproven:
            first = next(iter(self._suspects))
            self._start(first, self._suspects.pop(first))
        try:
            events = list(self._engine.step())
        except Exception as error:
            if jax.process_count() > 1:  # the others may have gone on
                raise
            self._blame(error)
        else:
            self._report(events)
        self._counters.unfinished = len(self._choices)
        news, self._news = self._news, []
        return news

    def _start(self, number: int, order: Order) -> None:
        try:
            jobs = self._engine.submit_all(order.prompts, n=order.n, **order.settings)
        except Exception as error:
            self._fail(number, Failure.of(error))
            return
        self._running[number] = order, jobs
        self._choices |= {job: _Choice(number, Update(index)) for index, job in enumerate(jobs)}
        self._unproven.add(number)
        self._news.append((number, None))

    def _drop(self, number: int) -> None:
        self._waiting.pop(number, None)
        self._suspects.pop(number, None)
        self._unproven.discard(number)
        for job in self._running.pop(number)[1] if number in self._running else ():
            if self._choices.pop(job, None):
                job.cancel()
                self._counters.cancelled += 1

    def _fail(self, number: int, failure: Failure) -> None:
        self._drop(number)
        self._news.append((number, failure))

    def _blame(self, error: Exception) -> None:
        """The engine resumes every request after a fault, so one that causes it has to go."""
        failure = Failure.of(error)
        if len(self._unproven) > 1:
            new = {number: self._running[number][0] for number in sorted(self._unproven)}
            for number in new:
                self._drop(number)
            self._suspects = new | self._suspects
        elif self._running:
            self._fail(max(self._unproven or self._running), failure)

    def _report(self, events: list[Event[Job]]) -> None:
        for job in dict.fromkeys(self._gather(events)):
            if choice := self._choices.get(job):
                try:
                    self._news.append((choice.number, self._update(job, choice)))
                except Exception as error:  # a tokenizer may raise anything
                    self._fail(choice.number, Failure.of(error))

    def _gather(self, events: list[Event[Job]]) -> Iterator[Job]:
        """Notes the new tokens, and yields the jobs whose clients want them now."""
        for event in events:
            if event.kind in ("emitted", "finished") and (choice := self._choices.get(event.job)):
                self._unproven.discard(choice.number)
                choice.update.token_ids += event.token_ids
                choice.update.logprobs += event.logprobs
                choice.update.top_logprobs += event.top_logprobs
                if event.kind == "finished" or self._running[choice.number][0].stream:
                    yield event.job

    def _update(self, job: Job, choice: _Choice) -> Update:
        update, text = choice.update, job.text
        update.text, choice.shown = text[choice.shown :], len(text)
        if not choice.begun:
            update.prompt_scores = job.prompt_logprobs, job.prompt_top_logprobs
        choice.update, choice.begun = Update(update.index), True
        if job.done:
            update.result = job.result()
            if update.result.error:
                raise Failure(500, update.result.error)
            self._counters.add(update.result)
            del self._choices[job]
            if not any(other in self._choices for other in self._running[choice.number][1]):
                del self._running[choice.number]
        return update
