"""The base of a drafter that changes part of another one."""

import copy
from typing import Self

from specdec.drafters.base import Carry, Committed, Context, Drafter
from specdec.families.target import Target
from specdec.memory.declared import LayerSpec
from specdec.memory.kind import Caches
from specdec.policy.draft import Draft


class Wrapper[D: Drafter](Drafter):
    """Behaves as `inner` does, in all that a subclass leaves alone.

    >>> from specdec import NGram
    >>> class FirstOnly(Wrapper):
    ...     def propose(self, target, caches, carry, context):
    ...         draft, caches = self.inner.propose(target, caches, carry, context)
    ...         return draft.replace(valid=draft.valid.at[:, 1:].set(False)), caches
    >>> FirstOnly(NGram()).taps
    ()
    """

    def __init__(self, inner: D):
        self.inner, self.taps, self.lookahead = inner, inner.taps, inner.lookahead
        self.reads_target = inner.reads_target
        self.default_draft_tokens = inner.default_draft_tokens
        self.max_draft_tokens = inner.max_draft_tokens

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        return self.inner.cache_spec

    def check(self, target: Target) -> None:
        self.inner.check(target)

    def prepared(self, target: Target) -> Self:
        wrapper = copy.copy(self)
        wrapper.inner = self.inner.prepared(target)
        return wrapper

    def reach(self, draft_tokens: int) -> int:
        return self.inner.reach(draft_tokens)

    def init_carry(self, target: Target, batch: int) -> Carry:
        return self.inner.init_carry(target, batch)

    def extend(self, target: Target, caches: Caches, rows: Committed) -> tuple[Carry, Caches]:
        return self.inner.extend(target, caches, rows)

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        return self.inner.propose(target, caches, carry, context)
