"""How many drafts were kept, and how far another draw of prompts might move that."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from specdec.engine import Result

type Interval = tuple[float, float]


class Answer(NamedTuple):
    """The result of one turn of one prompt. Both count from 0."""

    prompt: int
    turn: int
    result: Result


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """The counts of some answers, and their ratios.

    Intervals are of 95%, over prompts: the rounds, turns and seeds of one prompt resemble each
    other, so together they are one observation. A single prompt has none.

    Attributes:
        capped: Answers that were cut at `max_new_tokens`, or at the context's end.
        tokens: What the rounds emitted. An answer's first token comes from its prefill.
        length: `tokens` ÷ `rounds`.
        accepted_by_position: For each draft position, the rounds that accepted it.
        by_position: The same as shares of all rounds.

    >>> from specdec import Engine, NGram, SamplingParams, bench, testing
    >>> engine = Engine(testing.tiny_target(), NGram(), batch_size=1, greedy_only=True)
    >>> measured = bench.compare(engine, [[1], [2]], SamplingParams(max_new_tokens=4), plain=False)
    >>> measured.overall.answers, measured.overall.tokens
    (2, 6)
    """

    prompts: int
    answers: int
    capped: int
    rounds: int
    tokens: int
    drafted: int
    accepted: int
    length: float
    interval: Interval | None
    accepted_by_position: list[int]
    by_position: list[float]
    intervals_by_position: list[Interval | None]

    @classmethod
    def of(cls, answers: Sequence[Answer], draft_tokens: int) -> Self:
        by_prompt = defaultdict[int, np.ndarray](lambda: np.zeros(3 + draft_tokens, int))
        for prompt, _, result in answers:
            counts = by_prompt[prompt]
            for one in result.trace:
                counts[:3] += 1, one.added, len(one.drafted)
                counts[3 : 3 + one.accepted] += 1
        rounds, tokens, drafted, *positions = np.array(list(by_prompt.values())).T
        total = int(rounds.sum())
        return cls(
            prompts=len(by_prompt),
            answers=len(answers),
            capped=sum(answer.result.finish_reason == "length" for answer in answers),
            rounds=total,
            tokens=int(tokens.sum()),
            drafted=int(drafted.sum()),
            accepted=int(np.sum(positions)),
            length=int(tokens.sum()) / total if total else 1.0,
            interval=ratio_interval(tokens, rounds),
            accepted_by_position=[int(kept.sum()) for kept in positions],
            by_position=[int(kept.sum()) / max(total, 1) for kept in positions],
            intervals_by_position=[ratio_interval(kept, rounds) for kept in positions],
        )


def ratio_interval(above: np.ndarray, below: np.ndarray) -> Interval | None:
    """Of Σ above ÷ Σ below, from independent pairs: the delta method, with Student's t."""
    from scipy.special import stdtrit  # it is slow to import

    if (count := np.count_nonzero(below)) < 2:
        return None
    ratio = above.sum() / below.sum()
    error = np.sqrt(np.square(above - ratio * below).sum() * count / (count - 1)) / below.sum()
    reach = stdtrit(count - 1, 0.975) * error
    return float(ratio - reach), float(ratio + reach)
