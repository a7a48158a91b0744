"""The drafter protocol.

A drafter absorbs committed tokens (`extend`) and guesses the next ones (`propose`). It sees the
cache only through views, so batching, paging, sharding and prefix reuse are not its concern.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx, struct
from jaxtyping import Array, Bool, Float, Int

from specdec.errors import SpecdecError
from specdec.models.transformer import FINAL, Transformer
from specdec.models.view import Entry, LayerSpec, Pools, View
from specdec.sampling import choose_draft
from specdec.settings import Settings

type Carry = Any
"""What `extend` leaves for `propose`: a pytree whose leaves have the batch as their first axis."""
type Choice = tuple[Int[Array, "batch"], Float[Array, "batch columns"]]
"""One draft, and the logits that it was drawn from."""


class Draft(struct.PyTreeNode):
    """A drafter's guesses at the tokens that follow the anchor.

    Attributes:
        tokens: Ids in the target's vocabulary.
        valid: Which are worth verifying. A draft after an invalid one is ignored.
        logits: What `Context.choose` returned: in a request that samples, their softmax is the
            distribution that each token was really drawn from. None if tokens were not drawn.
        vocab: The target id of each column of `logits`, if they cover only some.
        parents: For a tree, the earlier draft that each follows, or -1 for the anchor. A tree's
            tokens are not drawn, so it has no logits. None for a chain.
    """

    tokens: Int[Array, "batch drafts"]
    valid: Bool[Array, "batch drafts"]
    logits: Float[Array, "batch drafts columns"] | None = None
    vocab: Int[Array, "columns"] | None = None
    parents: Int[Array, "batch drafts"] | None = None

    @classmethod
    def empty(cls, batch: int) -> "Draft":
        return cls(jnp.zeros((batch, 0), jnp.int32), jnp.zeros((batch, 0), bool))

    @classmethod
    def chain(
        cls,
        tokens: Int[Array, "drafts batch"],
        logits: Float[Array, "drafts batch columns"],
        vocab: Int[Array, "columns"] | None = None,
    ) -> "Draft":
        """Consecutive choices, stacked as a scan stacks them."""
        return cls(tokens.T, jnp.ones(tokens.T.shape, bool), logits.swapaxes(0, 1), vocab)

    def ancestry(self) -> Bool[Array, "batch rows rows"]:
        """Whether row j is row i or comes before it. Row 0 is the anchor, row i + 1 draft i."""
        batch, rows = len(self.tokens), jnp.arange(1 + self.tokens.shape[1])
        if self.parents is None:
            return jnp.broadcast_to(rows <= rows[:, None], (batch, len(rows), len(rows)))
        parents = jnp.pad(self.parents + 1, ((0, 0), (1, 0)))
        reach = (rows == rows[:, None]) | (rows == parents[..., None])
        for _ in range((len(rows) - 1).bit_length()):
            reach = (reach[..., None] & reach[:, None]).any(axis=2)
        return reach

    def checked(self, vocab_size: int, depth: int) -> "Draft":
        """Also marks as invalid an id outside the vocabulary, a node too deep, and what follows."""
        if self.parents is None and self.tokens.shape[1] != depth:
            raise SpecdecError(
                f"the drafter gave a chain of {self.tokens.shape[1]}, but draft_tokens is {depth}; "
                "pad a short one with drafts that are not valid"
            )
        tokens = self.tokens.astype(jnp.int32)
        good = self.valid & (tokens >= 0) & (tokens < vocab_size)
        if self.parents is not None:
            good &= self.ancestry()[:, 1:, 1:].sum(axis=-1) <= depth
        valid = (good[:, None] | ~self.ancestry()[:, 1:, 1:]).all(axis=-1)
        return self.replace(tokens=jnp.where(good, tokens, 0), valid=valid)


@dataclass(frozen=True)
class Committed:
    """Consecutive tokens that the target has just processed and kept.

    Attributes:
        view: Their place in the drafter's cache. Rows after `last` are padding, and write nothing.
        tokens: The token at each position.
        next_tokens: The token after each.
        features: The target's state at each position, one array for each of the drafter's taps.
        last: Each request's last real row.
    """

    view: View
    tokens: Int[Array, "batch rows"]
    next_tokens: Int[Array, "batch rows"]
    features: tuple[Float[Array, "batch rows hidden"], ...]
    last: Int[Array, "batch"]

    def at_last(self, x: Array) -> Array:
        """Each request's last real row of `x`, which is `[batch, rows, ...]`."""
        return x[jnp.arange(len(x)), self.last]


@dataclass(frozen=True)
class Context:
    """What a drafter knows at the start of a round.

    Attributes:
        tokens: Each request's prompt and output so far, then padding.
        lengths: Tokens in the caches, which is also the position of the anchor: the newest
            token, not yet processed by the target.
        draft_tokens: How many tokens ahead to guess.
        view: `view(offset, rows, causal=True)` is a pass of `rows` rows over the drafter's cache,
            starting `offset` positions after the anchor's.
        tree_view: `tree_view(ancestry, rows)` is a pass over the newest `rows` nodes of a tree
            whose roots are at the anchor's position.
        live: Which requests are running. The others' drafts are ignored.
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
        columns, rows = choose_draft(rows, self.settings, positions)
        return columns.reshape(logits.shape[:-1]), rows.reshape(logits.shape)


class Drafter(nnx.Module):
    """The base of every drafter. Only `propose` has no default."""

    taps: tuple[int, ...] = ()
    """The target's states that `extend` gets: j is the stream after j layers, -1 its norm."""
    lookahead: int = 0
    """1 if the cache entry at a position depends on the token after it, else 0."""
    default_draft_tokens: int | None = None
    """None leaves it to the device."""
    max_draft_tokens: int | None = None
    _cache_layers: tuple[tuple[tuple[str, Entry], ...], ...] = ()

    def __init__(self, cache_spec: Sequence[Mapping[str, tuple[int, int]]] = ()):
        """`cache_spec` gives, for each cache layer, the `(heads, width)` of its entries by name."""
        self._cache_layers = tuple(
            tuple((name, Entry(*size)) for name, size in layer.items()) for layer in cache_spec
        )

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        """The cache layers that this drafter needs."""
        return tuple(map(dict, self._cache_layers))

    def check(self, target: Transformer) -> None:
        """Refuses a target that this drafter was not made for."""
        layers = len(target.layers)
        if not all(FINAL <= tap <= layers for tap in self.taps):
            raise SpecdecError(
                f"the drafter is for another target: it taps {self.taps}, of {layers} layers"
            )

    def prepared(self, target: Transformer) -> Self:
        """An equivalent drafter that holds what it would derive from `target` in every round."""
        return self

    def reach(self, draft_tokens: int) -> int:
        """How many positions, from the anchor's on, a round may write."""
        return draft_tokens + 1

    def init_carry(self, target: Transformer, batch: int) -> Carry:
        """The carry of requests that have absorbed nothing yet."""
        return None

    def extend(self, target: Transformer, pools: Pools, rows: Committed) -> tuple[Carry, Pools]:
        """Absorbs committed tokens. All history must go through the pools, not the carry."""
        return None, pools

    def propose(
        self, target: Transformer, pools: Pools, carry: Carry, context: Context
    ) -> tuple[Draft, Pools]:
        """Guesses the next tokens. What this writes to the pools is discarded after the round."""
        raise NotImplementedError


class Plain(Drafter):
    """Drafts nothing, which makes a round one step of ordinary decoding."""

    default_draft_tokens = max_draft_tokens = 0

    def propose(
        self, target: Transformer, pools: Pools, carry: Carry, context: Context
    ) -> tuple[Draft, Pools]:
        return Draft.empty(len(context.tokens)), pools
