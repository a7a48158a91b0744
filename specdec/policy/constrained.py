"""The policy under which a request's output follows its grammar.

A grammar's parser runs on the host, and each row's mask depends on the drafts before it. So a round
calls back to the host once it has drafted, and every row is masked before it is judged.
"""

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from specdec.parallel.layout import Layout
from specdec.policy.base import Policy
from specdec.policy.cutoffs import Logits
from specdec.policy.trial import Odds, Trial

_PARSERS = weakref.WeakValueDictionary[int, "Parser"]()
"""By number, since engines share compiled programs, and those hold nothing of a request."""
_NUMBERS = itertools.count(1)
_NO_PARENT = -2


class Parser:
    """Follows one request's tokens through its grammar, for as long as someone holds it.

    Attributes:
        number: What `Settings.parser` calls it.
    """

    def __init__(self, matcher: Any, output: Sequence[int], length: int):
        """Takes an unused llguidance matcher, for `length` tokens that end with `output`."""
        self._matcher, self._length, self.number = matcher, length, next(_NUMBERS)
        matcher.consume_tokens(output)
        _PARSERS[self.number] = self

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def fill(
        self,
        masks: UInt8[np.ndarray, "rows bytes"],
        length: int,
        recent: list[int],
        drafts: list[int],
        parents: list[int],
    ) -> None:
        """Masks the rows that follow `length` tokens, of which `recent` are the last.

        A row after a forbidden draft is never reached, and is left as it is.
        """
        if (new := length - self._length) < 0:  # a prefill that draws no token
            return
        matcher, self._length = self._matcher, length
        if new:
            matcher.consume_tokens(recent[-new:])

        def visit(row: int) -> None:
            mask = matcher.compute_bitmask()[: masks.shape[1]]
            masks[row] = np.frombuffer(mask, np.uint8)
            for index, token in enumerate(drafts) if not matcher.is_stopped() else ():
                if parents[index] == row - 1 and mask[token // 8] >> token % 8 & 1:
                    matcher.consume_token(token)
                    visit(index + 1)
                    matcher.rollback(1)

        visit(0)
        if matcher.is_error():  # With no token allowed, the request fails.
            masks[:] = 0


class Constrained(Policy):
    """Another policy, after whose `process` the tokens that a grammar forbids are removed.

    A forbidden draft stays valid, and is rejected as any other with p = 0.
    """

    def __init__(self, inner: Policy, most_added: int, layout: Layout):
        """No round adds more than `most_added` tokens to a request."""
        self.inner, self.most_added, self.layout = nnx.data(inner), most_added, layout
        self.judges_trees = inner.judges_trees

    def process(self, trial: Trial, logits: Logits) -> Logits:
        draft, (batch, rows, vocab) = trial.draft, logits.shape
        places = trial.lengths[:, None] + jnp.arange(1 - self.most_added, 1)
        parents = jnp.arange(rows - 1) - 1 if draft.parents is None else draft.parents
        size = -(-vocab // 8)
        masks = jax.pure_callback(
            partial(_masks, size),
            jax.ShapeDtypeStruct((batch, rows, size), jnp.uint8),
            trial.settings.parser,
            trial.lengths + 1,
            jnp.take_along_axis(trial.tokens, places, axis=1, mode="clip"),
            draft.tokens,
            jnp.where(draft.valid, parents, _NO_PARENT),
        )
        masks = self.layout.constrain(masks, jax.P())  # On a mesh, one device has called back.
        allowed = jnp.unpackbits(masks, axis=-1, count=vocab, bitorder="little")
        return jnp.where(allowed, self.inner.process(trial, logits), -jnp.inf)

    @property
    def keyed_by_round(self) -> bool:
        return self.inner.keyed_by_round

    def init_state(self, batch: int) -> Any:
        return self.inner.init_state(batch)

    def limit(self, trial: Trial) -> Int[Array, "batch"] | None:
        return self.inner.limit(trial)

    def accept(
        self, trial: Trial, odds: Odds
    ) -> tuple[Int[Array, "batch"], Float[Array, "batch rows vocab"]]:
        return self.inner.accept(trial, odds)

    def update(
        self, trial: Trial, tokens: Int[Array, "batch slots"], added: Int[Array, "batch"]
    ) -> Any:
        return self.inner.update(trial, tokens, added)

    def has_own(self, method: str) -> bool:
        return method == "process" or self.inner.has_own(method)


def _masks(size: int, *columns: Array) -> UInt8[np.ndarray, "batch rows bytes"]:
    """A bit for each token, which is set if it is allowed. `columns` end with `fill`'s."""
    masks = np.full((len(columns[0]), 1 + columns[-1].shape[1], size), 255, np.uint8)
    for own, number, *rest in zip(masks, *(np.asarray(x).tolist() for x in columns), strict=True):
        if parser := _PARSERS.get(number):
            parser.fill(own, *rest)
    return masks
