"""Everything that decides a training run's result, besides its target and its data."""

import math
from dataclasses import dataclass

from specdec.errors import SpecdecError

METHODS = ("eagle3", "dflash", "mtp", "dspark")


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
        label_temperature: Below 1 favours greedy decoding, at some cost to sampling.
        seed: Decides the first weights, the order of the data and the anchors.
        draft_tokens: Drafts from each anchor. By default 5, or 7 in a block.
        layers: By default 1 for EAGLE-3 and 3 for a block. MTP has one, like the target's last.
        kv_heads: By default as many as the target has.
        draft_vocab: How many tokens it can draft. By default 16,384 for EAGLE-3, otherwise all.
        taps: The target states that it reads: j is the stream after j layers.
    """

    method: str = "eagle3"
    steps: int = 4000
    batch_size: int = 4
    length: int = 2048
    anchors: int | None = None
    learning_rate: float | None = None
    label_temperature: float = 0.5
    seed: int = 0
    draft_tokens: int | None = None
    layers: int | None = None
    kv_heads: int | None = None
    draft_vocab: int | None = None
    taps: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise SpecdecError(f"method must be one of {list(METHODS)}, got {self.method!r}")
        for name, value in vars(self).items():
            if name != "seed" and isinstance(value, int | float) and not 0 < value < math.inf:
                raise SpecdecError(f"{name} must be finite and above 0, got {value}")
        if min(self.seed, *(self.taps or (0,))) < 0:
            raise SpecdecError("the seed and the taps must be at least 0")
        if self.method == "mtp" and (self.layers or self.kv_heads or self.taps):
            raise SpecdecError("MTP is shaped by its target: it takes no layers, kv_heads or taps")

    @property
    def in_blocks(self) -> bool:
        return self.method in ("dflash", "dspark")

    @property
    def drafts(self) -> int:
        return self.draft_tokens or (7 if self.in_blocks else 5)

    @property
    def anchors_a_row(self) -> int:
        return min(self.anchors or -(-self.length // (4 if self.in_blocks else 2)), self.length)
