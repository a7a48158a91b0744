"""The record of a round, and the figures that come from many."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, slots=True)
class Round:
    """One round of one request.

    Attributes:
        emitted: Output tokens that existed before its drafts.
        drafted: The drafts that were verified.
        accepted: How many of those were output.
        added: All the tokens that it output: one more, unless the request ended on a draft.
        fell_back: Whether its index seed was invalid, so that the indexer ran.
        draft_logits: `[drafts, columns]`, if the engine was asked to keep them.
    """

    emitted: int
    drafted: list[int]
    accepted: int
    added: int
    draft_logits: np.ndarray | None = field(default=None, compare=False, repr=False)
    fell_back: bool = field(default=False, compare=False)


def acceptance_length(rounds: Iterable[Round]) -> float:
    """Tokens emitted by rounds ÷ rounds, the bonus token included. Plain decoding has 1."""
    added = [one.added for one in rounds]
    return sum(added) / len(added) if added else 1.0


def acceptance_by_position(rounds: Iterable[Round], draft_tokens: int) -> list[float]:
    """For each draft position, the share of rounds that accepted it."""
    accepted = [one.accepted for one in rounds]
    return [sum(n > i for n in accepted) / max(len(accepted), 1) for i in range(draft_tokens)]


def repetition(outputs: Iterable[Sequence[int]], n: int = 8) -> float:
    """The share of tokens that end an n-gram seen earlier in the same output.

    Loops are easy to draft, so a high figure here flatters acceptance length.
    """
    repeated = total = 0
    for ids in outputs:
        grams = [tuple(ids[i : i + n]) for i in range(len(ids) - n + 1)]
        repeated, total = repeated + len(grams) - len(set(grams)), total + len(ids)
    return repeated / max(total, 1)
