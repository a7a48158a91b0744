"""The base of a drafter that changes only how another one proposes."""

import copy
from typing import Self

from specdec.drafters.base import Carry, Committed, Drafter
from specdec.models.transformer import Transformer
from specdec.models.view import LayerSpec, Pools


class Wrapper[D: Drafter](Drafter):
    def __init__(self, inner: D):
        self.inner, self.taps, self.lookahead = inner, inner.taps, inner.lookahead
        self.default_draft_tokens = inner.default_draft_tokens

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        return self.inner.cache_spec

    def check(self, target: Transformer) -> None:
        self.inner.check(target)

    def prepared(self, target: Transformer) -> Self:
        wrapper = copy.copy(self)
        wrapper.inner = self.inner.prepared(target)
        return wrapper

    def reach(self, draft_tokens: int) -> int:
        return self.inner.reach(draft_tokens)

    def init_carry(self, target: Transformer, batch: int) -> Carry:
        return self.inner.init_carry(target, batch)

    def extend(self, target: Transformer, pools: Pools, rows: Committed) -> tuple[Carry, Pools]:
        return self.inner.extend(target, pools, rows)
