"""Examples, and how they are packed into batches of one shape."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Int

from specdec.errors import SpecdecError, whole_number
from specdec.train.recipe import MOST, Recipe

_OPEN_ROWS = 16
"""How many unfinished rows packing chooses among. More leave less padding."""


class Example(NamedTuple):
    """One document. `supervised` marks the tokens that stand for the target's own output.

    >>> Example.of(prompt=[5, 6], answer=[7]).supervised.tolist()
    [False, False, True]
    """

    tokens: Int[np.ndarray, "length"]
    supervised: Bool[np.ndarray, "length"]

    @classmethod
    def of(cls, prompt: Sequence[int], answer: Sequence[int]) -> Self:
        tokens = np.array([*prompt, *answer], np.int32)
        return cls(tokens, np.arange(len(tokens)) >= len(prompt))

    def cut(self, length: int) -> "Example":
        return Example(self.tokens[:length], self.supervised[:length])

    @property
    def teaches(self) -> bool:
        """Whether it holds an anchor and a token to draft after it."""
        return bool((self.supervised[1:-1] & self.supervised[2:]).any())


class Batch(NamedTuple):
    """Rows of documents laid end to end.

    Attributes:
        positions: Restart from 0 with each document, and are 0 in padding.
        supervised: As in `Example`, but never the first token of a document.
        anchors: The columns from which to draft. Each stands for the newest token of a round, so
            one that is not supervised, such as column 0, counts for nothing.

    >>> batch = next(batches([Example.of([5], [6, 7])], batch_size=1, length=7, anchors=2))
    >>> batch.positions.tolist(), batch.anchors.tolist()
    ([[0, 1, 2, 0, 1, 2, 0]], [[1, 4]])
    """

    tokens: Int[Array | np.ndarray, "batch length"]
    positions: Int[Array | np.ndarray, "batch length"]
    supervised: Bool[Array | np.ndarray, "batch length"]
    anchors: Int[Array | np.ndarray, "batch anchors"]


def batches(
    examples: Sequence[Example],
    *,
    batch_size: int,
    length: int,
    anchors: int,
    seed: int = 0,
    start: int = 0,
) -> Iterator[Batch]:
    """Packed batches without end, reshuffled every epoch. Batch `start` comes first.

    Args:
        examples: Each is cut to `length` tokens.
        batch_size: Rows a batch.
        length: Tokens a row.
        anchors: The most that a row gets, chosen at random among its supervised tokens.
        seed: With the step, decides the order and the anchors.
        start: The step from which to resume.

    >>> next(batches([Example.of([5], [6, 7])], batch_size=2, length=4, anchors=1)).tokens.tolist()
    [[5, 6, 7, 0], [5, 6, 7, 0]]
    """
    Recipe(batch_size=batch_size, length=length, anchors=anchors, seed=seed)  # has the limits
    start = whole_number("start", start, 0, MOST["steps"])
    examples = [cut for example in examples if (cut := example.cut(length)).teaches]
    if not examples:
        raise SpecdecError(
            f"there is nothing to learn from: no example has two answer tokens in a row within"
            f" its first {length}"
        )
    groups = enumerate(itertools.batched(_packed(examples, length, seed), batch_size))
    return (
        pack(rows, length, anchors, np.random.default_rng([seed, 1, step]))
        for step, rows in itertools.islice(groups, start, None)
    )


def pack(
    rows: Sequence[Sequence[Example]], length: int, anchors: int, rng: np.random.Generator
) -> Batch:
    tokens, positions = np.zeros((2, len(rows), length), np.int32)
    supervised = np.zeros(tokens.shape, bool)
    for index, row in enumerate(rows):
        end = 0
        for example in row:
            span = index, slice(end, end := end + len(example.tokens))
            tokens[span], supervised[span] = example
            positions[span] = np.arange(len(example.tokens))
    supervised &= positions > 0
    usable = supervised & np.roll(supervised, -1, axis=1)
    chosen = np.argsort(rng.random(usable.shape) - usable, axis=1)[:, :anchors]
    chosen = np.sort(chosen * np.take_along_axis(usable, chosen, axis=1), axis=1)
    return Batch(tokens, positions, supervised, chosen.astype(np.int32))


def _packed(examples: Sequence[Example], length: int, seed: int) -> Iterator[list[Example]]:
    """Puts each example in the fullest row with room for it; failing that, closes the fullest."""
    rows: list[list[Example]] = [[] for _ in range(_OPEN_ROWS)]
    room = np.full(_OPEN_ROWS, length)
    for epoch in itertools.count():
        for index in np.random.default_rng([seed, 0, epoch]).permutation(len(examples)).tolist():
            size = len(examples[index].tokens)
            if room.max() < size:
                fullest = room.argmin()
                yield rows[fullest]
                rows[fullest], room[fullest] = [], length
            best = np.where(room >= size, room, length + 1).argmin()
            rows[best].append(examples[index])
            room[best] -= size
