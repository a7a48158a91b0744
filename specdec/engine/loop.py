"""The host's loop: plan calls, send them, and read results back while later calls run."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from specdec.engine.events import Event
from specdec.engine.handoff import Handoff
from specdec.engine.logprobs import Logprobs
from specdec.engine.programs import Extras, Weights
from specdec.engine.request import Request
from specdec.engine.runner import Call, Runner
from specdec.engine.scheduler import Piece, Scheduler, Seat
from specdec.parallel.layout import outside_any_mesh
from specdec.policy.logprobs import Scores
from specdec.round.commit import BROKEN, Info
from specdec.round.state import Status

_BROKEN_DRAFTER = (
    "the drafter's logits hold NaN, so its drafts are left out and only cost time; "
    "if it overflows float16, use bfloat16"
)


class _Failed(Exception):
    """One request's own call raised. That is its result, and nothing for the others' callers."""


class Loop:
    def __init__(self, runner: Runner):
        self.runner, self.scheduler = runner, Scheduler(runner.sizes)
        self.unfinished: dict[Request, None] = {}
        self._calls: deque[Call] = deque()
        self._events: list[Event[Request]] = []
        self._peak = 0
        """The most requests that there have been at once, since there were none."""
        self._warned = False

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Nothing half done is trusted, so the device starts afresh.

        After a fault, requests resume from their tokens. An interrupt can land between any two
        lines, those that append to them included, so it cancels them.
        """
        try:
            with outside_any_mesh():
                yield
        except BaseException as error:
            self._calls.clear()
            self.scheduler = Scheduler(self.runner.sizes)
            for request in list(self.unfinished):
                if isinstance(error, Exception) and not request.finish_reason:
                    self.scheduler.add(request)
                else:
                    self._finish(request)
            with outside_any_mesh():
                self.runner.recover()
            raise

    def add(self, request: Request) -> None:
        if request.handoff and request.handoff.model != self.runner.identity:
            request.handoff = None  # the weights have changed, so it is prefilled again
        with self.guarded():
            self._peak = max(self._peak * bool(self.unfinished), len(self.unfinished) + 1)
            self.unfinished[request] = None
            self.scheduler.add(request)

    def end(self, request: Request) -> None:
        """Frees all that a request holds. If it has not finished, it is cancelled."""
        with self.guarded():
            self._finish(request)

    def step(self) -> list[Event[Request]]:
        """Returns all that has happened since the last step."""
        with suppress(_Failed), self.guarded():
            self._step()
        events, self._events = self._events, []
        return events

    def drain(self, keep: int = 0) -> None:
        """Reads back all but the last `keep` calls."""
        while len(self._calls) > keep:
            self._read(self._calls.popleft())

    def swap(self, weights: Weights, version: int) -> None:
        """No entry that the old weights made outlives them."""
        self._vacate()
        with self.guarded():
            self.runner.hold(weights)
            self.runner.version = version
            for request in self.unfinished:
                request.handoff = None

    def release(self) -> None:
        self._vacate()
        self.runner.release()

    def warm_up(self, demands: Sequence[int], kinds: Iterable[Extras]) -> None:
        with self.guarded():
            self.runner.warm_up(self.scheduler.tables, demands, kinds)

    def _vacate(self) -> None:
        """Drops every cached entry. Requests resume from their tokens."""
        with suppress(_Failed), self.guarded():
            self.drain()
        with self.guarded():
            for request in reversed(list(self.scheduler.seats)):
                self._events.append(self.scheduler.preempt(request))
            self.scheduler.forget_prefixes()

    def _step(self) -> None:
        scheduler, runner = self.scheduler, self.runner
        # Running requests get their pages first. Unread rounds inflate what they ask for.
        if not scheduler.reserve():
            self.drain()
            self._events += scheduler.make_room()
        earlier = len(self._calls)

        # A bounded number of chunks, so that long prompts do not stall those that are decoding.
        for _ in range(runner.sizes.rounds):
            admitted, pieces = scheduler.plan_chunk()
            for seat in admitted:
                self._events.append(Event("admitted", seat.request))
                with self._failing(seat.request):
                    seat.request.start_parsing()
                    runner.admit(seat, scheduler.tables)
            if not pieces:
                break
            decodes = any(piece.seat.request.decodes for piece in pieces)
            self._calls.append(runner.prefill(pieces, scheduler.tables, decodes * self._peak))

        if seats := scheduler.decodable():
            self._calls.append(runner.decode(seats, scheduler.tables, demand=self._peak))
            for seat in seats:
                seat.rounds += runner.sizes.rounds
        self.drain(keep=len(self._calls) - earlier if runner.options.overlap else 0)

    @contextmanager
    def _failing(self, request: Request) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            request.fail(error)
            raise _Failed from error

    def _read(self, call: Call) -> None:
        seats = {seat.slot: seat for seat in call.seats if self._is_held(seat)}
        scored = [(row, piece) for row, piece in call.scored if self._is_held(piece.seat)]
        if not seats and not scored:
            return
        for seat in seats.values():
            seat.rounds -= call.rounds
        slots, info, policy_state = call.reply.read()
        info = jax.tree.map(lambda x: x.swapaxes(0, 1), info)
        for row, piece in scored:
            _keep_scores(piece, jax.tree.map(itemgetter((row, 0)), info.scores))
        if call.rounds and len(self.runner.tuner.lengths) > 1:
            asking = [s.slot for s in call.seats if s.request.params.draft_tokens is not None]
            free, queued = info.added[~np.isin(slots, asking)], bool(self.scheduler.waiting)
            self.runner.tuner.note_output(call.draft_tokens, free, queued)
        self._deal(seats, slots, info, policy_state, logged=call.rounds > 0)
        if not self._warned and (info.drafted[info.added > 0] == BROKEN).any():
            self._warned = True
            warnings.warn(_BROKEN_DRAFTER, RuntimeWarning, stacklevel=1)

    def _deal(
        self, seats: dict[int, Seat], slots: np.ndarray, info: Info, policy_state: Any, logged: bool
    ) -> None:
        """Gives each request its row of a reply. Here `info` has the batch before the rounds."""
        real = np.arange(info.tokens.shape[-1]) < info.added[..., None]
        fell_back = np.zeros_like(info.added) if info.fell_back is None else info.fell_back
        counts = np.dstack([info.added, info.accepted, fell_back, info.drafted])
        # Lists for all rows at once: NumPy calls for each would keep a small model's GPU waiting.
        tokens, logprobs = info.tokens[real].tolist(), info.logprobs[real].tolist()
        ends, statuses = [0, *real.sum(axis=(1, 2)).cumsum().tolist()], info.status[:, -1].tolist()
        for row, slot in enumerate(slots.tolist()):
            if slot not in seats:
                continue
            request, own = seats[slot].request, slice(ends[row], ends[row + 1])
            if logged:
                logits = None if info.draft_logits is None else np.asarray(info.draft_logits[row])
                request.log.add(len(request.output), counts[row], logits)
            if policy_state is not None:
                request.policy_state = jax.tree.map(itemgetter(row), policy_state)
            new = Logprobs(logprobs[own])
            if request.params.wants_details:
                new.detail(jax.tree.map(itemgetter((row, real[row])), info.details), request.params)
            self._append(seats[slot], tokens[own], new, statuses[row])

    def _is_held(self, seat: Seat) -> bool:
        return self.scheduler.seats.get(seat.request) is seat

    def _append(self, seat: Seat, tokens: list[int], logprobs: Logprobs, status: int) -> None:
        request, before = seat.request, len(seat.request.output)
        try:
            request.append(tokens, logprobs, status, self.runner.version)
        except Exception as error:  # a tokenizer may raise anything
            request.fail(error)
        if count := len(request.output) - before:
            emitted = tokens[:count], logprobs.raw[:count], logprobs.top[:count]
            self._events.append(Event("emitted", request, *emitted))
        if status != Status.ERROR:
            self.scheduler.publish(seat, request.length)
        if request.prefill_only:
            with self._failing(request):
                request.handoff = self._hand_off(seat, status)
        if request.finish_reason or request.prefill_only:
            self._finish(request)

    def _hand_off(self, seat: Seat, status: int) -> Handoff:
        request, (entries, carry) = seat.request, self.runner.export(seat, self.scheduler.tables)
        return Handoff(
            model=self.runner.identity,
            params=request.params,
            prompt_token_ids=request.tokens[: request.prompt_length],
            token_ids=request.output,
            logprobs=request.logprobs.raw,
            status=status,
            entries=entries,
            carry=carry,
            policy_state=jax.tree.leaves(request.policy_state),
            details=request.logprobs if request.params.wants_details else None,
        )

    def _finish(self, request: Request) -> None:
        request.finish_reason = request.finish_reason or "cancelled"
        request.matcher = request.parser = None
        self.scheduler.remove(request)
        if request in self.unfinished:
            del self.unfinished[request]
            self._events.append(Event("finished", request))


def _keep_scores(piece: Piece, scores: Scores) -> None:
    request, (first, ids) = piece.seat.request, piece.scored
    wanted = jax.tree.map(itemgetter(slice(first, first + len(ids))), scores)
    index = piece.start + first - request.scored.start
    request.logprobs.score(index, wanted, request.params.top_logprobs)
