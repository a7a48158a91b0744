"""Everything that decides a training run's result, besides its target and its data."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from specdec.drafters.lookup import MOST_MATCHED
from specdec.errors import SpecdecError, whole_number
from specdec.round.start import MAX_DRAFT_TOKENS

METHODS = ("eagle3", "dflash", "mtp", "dspark", "dflash2", "peagle")
OBJECTIVES = ("ce", "lk-log", "lk-hybrid")

MOST = {
    "steps": 100_000_000,
    "batch_size": 16_384,
    "length": 1 << 17,
    "anchors": 1 << 17,
    "seed": 2**64 - 1,
    "draft_tokens": MAX_DRAFT_TOKENS,
    "lookup": MOST_MATCHED,
    "layers": 64,
    "kv_heads": 1024,
    "draft_vocab": 1 << 24,
}
"""Far above real use. Beyond these, packing, compiling or allocating would take long to fail."""
MOST_TOKENS_A_STEP = 1 << 24
_RANGES = {"learning_rate": (1e-12, 10), "label_temperature": (1e-6, 100)}
_MOST_TAPS, _DEEPEST_TAP = 128, 1024


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What to train, and how. Fine-tuning keeps the drafter's shape and ignores the last four.

    Attributes:
        method: One of `METHODS`.
        steps: Optimiser steps.
        batch_size: Rows a step, over all devices together.
        length: Tokens a row. Examples are packed into rows, and longer ones are cut.
        anchors: The most places in a row from which to draft. By default half of its tokens,
            or a quarter for a method that drafts in blocks.
        learning_rate: The peak. By default 2e-3, or a tenth of that when fine-tuning.
        objective: "ce" for cross-entropy, or "lk-log" or "lk-hybrid" for acceptance itself.
        label_temperature: Below 1 favours greedy decoding, at some cost to sampling.
        seed: Decides the first weights, the order of the data and the anchors.
        draft_tokens: Drafts from each anchor. By default 5, or 7 in a block.
        lookup: Gives EAGLE-3 a lookup head for matches of up to so many tokens; 0 takes it away.
        layers: By default 1 for EAGLE-3 and 3 for a block. MTP has one, like the target's last.
        kv_heads: By default as many as the target has.
        draft_vocab: How many tokens it can draft. By default 16,384 for an EAGLE, otherwise all.
        taps: The target states that it reads: j is the stream after j layers.

    >>> Recipe(method="dflash").drafts
    7
    >>> Recipe(draft_tokens=100_000)
    Traceback (most recent call last):
    specdec.errors.SpecdecError: draft_tokens can be at most 128, got 100,000
    """

    method: str = "eagle3"
    steps: int = 4000
    batch_size: int = 4
    length: int = 2048
    anchors: int | None = None
    learning_rate: float | None = None
    objective: str = "ce"
    label_temperature: float = 0.5
    seed: int = 0
    draft_tokens: int | None = None
    lookup: int | None = None
    layers: int | None = None
    kv_heads: int | None = None
    draft_vocab: int | None = None
    taps: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise SpecdecError(f"method must be one of {list(METHODS)}, got {self.method!r}")
        for name, value in vars(self).items():
            if name != "method" and (value is not None or getattr(Recipe, name) is not None):
                object.__setattr__(self, name, _checked(name, value))
        whole_number("batch_size × length", self.batch_size * self.length, most=MOST_TOKENS_A_STEP)
        if self.method == "mtp" and (self.layers or self.kv_heads or self.taps):
            raise SpecdecError("MTP is shaped by its target: it takes no layers, kv_heads or taps")
        if self.lookup and self.method != "eagle3":
            raise SpecdecError(f"only eagle3 can have a lookup head, not {self.method}")

    @property
    def in_blocks(self) -> bool:
        return self.method in ("dflash", "dspark", "dflash2", "peagle")

    @property
    def drafts(self) -> int:
        return self.draft_tokens or (7 if self.in_blocks else 5)

    @property
    def anchors_a_row(self) -> int:
        return min(self.anchors or -(-self.length // (4 if self.in_blocks else 2)), self.length)


def _checked(name: str, value: Any) -> Any:
    """As a plain Python value, which a run's notes can hold."""
    if name in MOST:
        return whole_number(name, value, 0 if name in ("seed", "lookup") else 1, MOST[name])
    if name == "objective":
        if value not in OBJECTIVES:
            raise SpecdecError(f"objective must be one of {list(OBJECTIVES)}, got {value!r}")
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if name == "taps":
        if not isinstance(value, Iterable):
            raise SpecdecError(f"taps must be a list of layers, got {value!r}")
        taps = tuple(whole_number("a tap", tap, 0, _DEEPEST_TAP) for tap in value)
        whole_number("the number of taps", len(taps), 0, _MOST_TAPS)
        return taps
    least, most = _RANGES[name]
    if not isinstance(value, Real) or not least <= float(value) <= most:
        raise SpecdecError(f"{name} must be from {least:g} to {most:g}, got {value!r}")
    return float(value)
