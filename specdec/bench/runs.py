"""Timed passes of one engine over some conversations."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from specdec.bench.acceptance import Answer
from specdec.bench.conversations import Conversation
from specdec.engine import Engine, Result
from specdec.engine.result import sound
from specdec.errors import SpecdecError
from specdec.policy.params import SamplingParams


@dataclass(frozen=True)
class Timing:
    """One run. Its seconds include prefill and the host, but not compilation."""

    tokens: int
    seconds: float
    tokens_per_second: float
    compile_seconds: float


@dataclass(frozen=True)
class Batch:
    """One turn of the `prompts` that have it, under one seed."""

    turn: int
    prompts: list[int]
    params: SamplingParams
    results: list[Result]
    seconds: float

    @property
    def ids(self) -> list[list[int]]:
        return [result.prompt_token_ids for result in self.results]


@dataclass(frozen=True)
class Run:
    """Its figures are of one `seed`, or of all."""

    batches: list[Batch]
    compile_seconds: float

    def answers(self, seed: int | None = None) -> list[Answer]:
        return [
            Answer(prompt, batch.turn, result)
            for batch in self._under(seed)
            for prompt, result in zip(batch.prompts, batch.results, strict=True)
        ]

    def timing(self, seed: int | None = None) -> Timing:
        tokens = sum(len(answer.result.token_ids) for answer in self.answers(seed))
        seconds = sum(batch.seconds for batch in self._under(seed))
        return Timing(tokens, seconds, tokens / seconds, self.compile_seconds)

    def _under(self, seed: int | None) -> list[Batch]:
        return [batch for batch in self.batches if seed in (None, batch.params.seed)]


def check(engine: Engine, conversations: Sequence[Conversation], params: SamplingParams) -> None:
    """Refuses, before anything compiles, a turn that no earlier answers could make right."""
    for turn, prompts in enumerate(_turns(conversations)):
        _encoded(engine, conversations, {index: ["."] * turn for index in prompts}, params)


def converse(
    engine: Engine, conversations: Sequence[Conversation], each: Sequence[SamplingParams]
) -> Run:
    turns, batches = _turns(conversations), []
    compile_seconds = _warm_up(engine, turns)
    for params in each:
        said = defaultdict[int, list[str]](list)
        for turn, prompts in enumerate(turns):
            ids = _encoded(engine, conversations, {index: said[index] for index in prompts}, params)
            batches.append(_timed(engine, turn, prompts, ids, params))
            for index, result in zip(prompts, batches[-1].results, strict=True):
                said[index].append(result.text)
    return Run(batches, compile_seconds)


def repeat(engine: Engine, run: Run) -> Run:
    """Gives another engine the very same ids, so that the two are timed on equal work."""
    compile_seconds = _warm_up(engine, (batch.prompts for batch in run.batches))
    batches = [_timed(engine, one.turn, one.prompts, one.ids, one.params) for one in run.batches]
    return Run(batches, compile_seconds)


def _turns(conversations: Sequence[Conversation]) -> list[list[int]]:
    """For each turn, the conversations that have it."""
    turns = range(max(map(len, conversations)))
    return [[index for index, one in enumerate(conversations) if turn < len(one)] for turn in turns]


def _encoded(
    engine: Engine,
    conversations: Sequence[Conversation],
    answers: dict[int, list[str]],
    params: SamplingParams,
) -> list[list[int]]:
    """The ids of the turn that follows each conversation's `answers`."""
    ids = []
    for index, said in answers.items():
        one = conversations[index]
        try:
            ids += engine.encode([one.prompt(said)], params, **vars(one.options))
        except SpecdecError as error:
            turn = f", turn {len(said) + 1}" if len(one) > 1 else ""
            raise SpecdecError(f"prompt {index + 1}{turn}: {error}") from None
    return ids


def _warm_up(engine: Engine, batches: Iterable[list[int]]) -> float:
    start = time.perf_counter()
    for size in set(map(len, batches)):
        engine.warm_up(size)
    return time.perf_counter() - start


def _timed(
    engine: Engine, turn: int, prompts: list[int], ids: list[list[int]], params: SamplingParams
) -> Batch:
    start = time.perf_counter()
    results = sound(engine.generate(ids, params))
    return Batch(turn, prompts, params, results, time.perf_counter() - start)
