"""The drafter protocol.

A drafter absorbs committed tokens (`extend`) and guesses the next ones (`propose`). It sees the
cache only through views, so batching, paging, sharding and prefix reuse are not its concern.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.errors import SpecdecError
from specdec.families.target import FINAL, Target
from specdec.memory.declared import Remembering
from specdec.memory.kind import Caches, rows_at
from specdec.memory.view import View
from specdec.policy.draft import Draft
from specdec.policy.sampling import sample_draft
from specdec.policy.settings import Settings

type Carry = Any
"""What `extend` leaves for `propose`: a pytree whose leaves have the batch as their first axis."""
type Choice = tuple[Int[Array, "batch"], Float[Array, "batch columns"]]
"""One draft, and the logits that it was drawn from."""


@dataclass(frozen=True)
class Committed:
    """Consecutive tokens that the target has just processed and kept.

    Attributes:
        view: Their place in the drafter's cache. Rows after `last` are padding, and write nothing.
        tokens: The token at each position.
        next_tokens: The token after each.
        features: The target's state at each position, one array for each of the drafter's taps.
        last: Each request's last real row.

    >>> tokens = jnp.array([[5, 6, 0]])
    >>> rows = Committed(None, tokens, tokens + 1, features=(), last=jnp.array([1]))
    >>> rows.at_last(tokens).tolist()
    [6]
    """

    view: View
    tokens: Int[Array, "batch rows"]
    next_tokens: Int[Array, "batch rows"]
    features: tuple[Float[Array, "batch rows hidden"], ...]
    last: Int[Array, "batch"]

    def at_last(self, x: Array) -> Array:
        """Each request's last real row of `x`, which is `[batch, rows, ...]`."""
        return rows_at(x, self.last[:, None])[:, 0]


@dataclass(frozen=True)
class Context:
    """What a drafter knows at the start of a round.

    Attributes:
        tokens: Each request's prompt and output so far, then padding.
        lengths: Tokens in the caches, which is also the position of the anchor: the newest
            token, not yet processed by the target.
        draft_tokens: How many tokens ahead to guess.
        view: `view(offset, rows, causal=True)` is a pass of `rows` rows over the drafter's cache,
            starting `offset` positions after the anchor's. Rows before the anchor write nothing.
        tree_view: `tree_view(ancestry, rows)` is a pass over the newest `rows` nodes of a tree
            whose roots are at the anchor's position.
        live: Which requests are running. The others' drafts are ignored.

    >>> tokens, lengths = jnp.array([[5, 6, 7, 0]]), jnp.array([2])
    >>> Context(tokens, lengths, 3, settings=None, view=None, tree_view=None).anchor.tolist()
    [7]
    """

    tokens: Int[Array, "batch length"]
    lengths: Int[Array, "batch"]
    draft_tokens: int
    settings: Settings
    view: Callable[..., View]
    tree_view: Callable[[Array, int], View]
    live: Bool[Array, "batch"] | bool = True

    @property
    def anchor(self) -> Int[Array, "batch"]:
        return self.tokens[jnp.arange(len(self.tokens)), self.lengths]

    def choose(
        self, logits: Float[Array, "batch *drafts columns"], index: int | Int[Array, "*drafts"]
    ) -> tuple[Int[Array, "batch *drafts"], Float[Array, "batch *drafts columns"]]:
        """Picks draft `index` (from 0), or several at once, as each request's settings say.

        Returns the chosen columns, and the logits to put in the `Draft`.
        """
        positions = self.lengths[:, None] + 1 + jnp.ravel(index)
        rows = logits.reshape(*positions.shape, -1)
        columns, rows = sample_draft(rows, self.settings, positions)
        return columns.reshape(logits.shape[:-1]), rows.reshape(logits.shape)


class Drafter(Remembering):
    """The base of every drafter. Only `propose` has no default.

    >>> class Repeat(Drafter):
    ...     def propose(self, target, caches, carry, context):
    ...         tokens = jnp.tile(context.anchor[:, None], (1, context.draft_tokens))
    ...         return Draft(tokens, jnp.ones(tokens.shape, bool)), caches
    >>> Repeat().reach(draft_tokens=3)
    4
    """

    taps: tuple[int, ...] = ()
    """The target's states that `extend` gets: j is the stream after j layers, -1 its norm."""
    lookahead: int = 0
    """1 if the cache entry at a position depends on the token after it, else 0."""
    reads_target = False
    """Whether `propose` gets the target's caches, to attend to and never to write. Every row of its
    views is then at the anchor's position, and sees the tokens before it."""
    default_draft_tokens: int | None = None
    """None leaves it to the device."""
    max_draft_tokens: int | None = None

    def check(self, target: Target) -> None:
        """Refuses a target that this drafter was not made for."""
        layers = target.config.depth
        if not all(FINAL <= tap <= layers for tap in self.taps):
            raise SpecdecError(
                f"the drafter is for another target: it taps {self.taps}, of {layers} layers"
            )

    def prepared(self, target: Target) -> Self:
        """An equivalent drafter that holds what it would derive from `target` in every round."""
        return self

    def reach(self, draft_tokens: int) -> int:
        """How many positions, from the anchor's on, a round may write."""
        return draft_tokens + 1

    def init_carry(self, target: Target, batch: int) -> Carry:
        """The carry of requests that have absorbed nothing yet."""
        return None

    def extend(self, target: Target, caches: Caches, rows: Committed) -> tuple[Carry, Caches]:
        """Absorbs committed tokens. All history must go through the caches, not the carry."""
        return None, caches

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        """Guesses the next tokens. What this writes to the caches is discarded after the round."""
        raise NotImplementedError


class Plain(Drafter):
    """Drafts nothing, which makes a round one step of ordinary decoding.

    >>> Plain().max_draft_tokens
    0
    """

    default_draft_tokens = max_draft_tokens = 0

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        return Draft.empty(len(context.tokens)), caches
