"""EAGLE-2's dynamic tree, for any drafter that drafts token by token or a block at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.drafters.base import Carry, Context, Drafter
from specdec.drafters.blockwise import Blockwise
from specdec.drafters.candidates import Candidates
from specdec.drafters.mtp import without_index_share
from specdec.drafters.ngram import latest
from specdec.drafters.stepwise import Stepwise, followed
from specdec.drafters.wrapper import Wrapper
from specdec.errors import SpecdecError, whole_number
from specdec.families.target import Target
from specdec.memory.kind import Caches, rows_at
from specdec.policy.draft import Draft

type Children = tuple[Float[Array, "batch #nodes width"], Int[Array, "batch #nodes width"]]
"""The log-probabilities and the ids of the likeliest tokens after each node of a level."""
type Expand = Callable[[int, Int[Array, "batch nodes"], Int[Array, "batch nodes"]], Children]
"""Of a level's depth, its tokens, and their parents' places in the level before."""

MAX_WIDTH, MAX_NODES = 32, 512


def tree_shape(width: int, nodes: int) -> tuple[int, int]:
    return (
        whole_number("a tree's width", width, most=MAX_WIDTH),
        whole_number("a tree's nodes", nodes, most=MAX_NODES),
    )


class Tree(Wrapper[Stepwise | Blockwise]):
    """Drafts the likeliest continuations, not one chain. `draft_tokens` is the tree's depth.

    Each level gives `width` children to each of the `width` likeliest nodes of the last. Of all
    these, the `nodes` likeliest are verified. With `width` at least `nodes`, none is missed.

    >>> from specdec.testing import tiny_drafter, tiny_target
    >>> Tree(tiny_drafter("eagle3", tiny_target()), width=2, nodes=6).taps
    (0, 1, 2)
    """

    def __init__(self, drafter: Drafter, width: int = 4, nodes: int = 24):
        if not isinstance(drafter, Stepwise | Blockwise):
            raise SpecdecError(
                "a tree needs a Stepwise drafter, such as EAGLE-3, MTP or a small model, or one "
                f"of blocks, such as DFlash; got {type(drafter).__name__}"
            )
        super().__init__(without_index_share(drafter))  # IndexShare is defined for chains alone.
        self.width, self.nodes = tree_shape(width, nodes)

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        if isinstance(self.inner, Stepwise) and not isinstance(self.inner, Blockwise):
            steps = _Steps(self.inner, target, caches, carry, context, self.width)
            return self._grow(steps.expand, context), steps.caches
        inner, width = self.inner, self.width
        slots, caches = inner.slots(target, caches, carry, context)
        if following := inner.following(target, slots):
            return self._grow(lambda d, x, _: following(d, x).best(width), context), caches
        scores, ids = Candidates(inner.logits(target, slots), inner.vocab).best(width)
        return self._grow(lambda d, *_: (scores[:, d, None], ids[:, d, None]), context), caches

    def _grow(self, expand: Expand, context: Context) -> Draft:
        # The frontier starts as the anchor alone. Candidates are numbered level after level.
        tokens, size = context.anchor[:, None], len(context.tokens)
        scores, numbers, above = jnp.zeros((size, 1)), jnp.full((size, 1), -1), 0 * tokens
        levels: list[tuple[Array, Array, Array]] = []
        for depth in range(context.draft_tokens):
            best, ids = expand(depth, tokens, above)
            scores = scores[..., None] + jnp.fmin(best, 0)  # NaN would outscore its parent
            ids, width = jnp.broadcast_to(ids, scores.shape).reshape(size, -1), ids.shape[-1]
            first = sum(level[0].shape[1] for level in levels)
            levels.append((ids, scores.reshape(size, -1), jnp.repeat(numbers, width, axis=1)))
            scores, kept = jax.lax.top_k(levels[-1][1], min(self.width, ids.shape[1]))
            tokens, numbers, above = rows_at(ids, kept), first + kept, kept // width

        # No child outscores its parent and ties go to the earlier, so the best form a tree.
        tokens, scores, parents = (jnp.concatenate(x, axis=1) for x in zip(*levels, strict=True))
        chosen = jnp.sort(jax.lax.top_k(scores, min(self.nodes, scores.shape[1]))[1])
        is_parent = rows_at(parents, chosen)[..., None] == chosen[:, None]
        parents = jnp.where(is_parent.any(axis=-1), is_parent.argmax(axis=-1), -1)
        return Draft(rows_at(tokens, chosen), jnp.ones(chosen.shape, bool), parents=parents)


class _Steps:
    """Takes a Stepwise drafter from level to level, each in one pass."""

    def __init__(
        self,
        inner: Stepwise,
        target: Target,
        caches: Caches,
        carry: Carry,
        context: Context,
        width: int,
    ):
        self.inner, self.target, self.context, self.width = inner, target, context, width
        self.caches, self.states = caches, inner.start(target, carry, len(context.tokens))[:, None]
        self.recent = latest(context.tokens, context.lengths[:, None], inner.recall)
        self.ancestry, self.frontier = jnp.zeros((len(context.tokens), 0, 0), bool), 0

    def expand(self, depth: int, tokens: Array, parents: Array) -> Children:
        inner, target, context = self.inner, self.target, self.context
        if depth:
            self.recent = followed(rows_at(self.recent, parents), tokens)
        if depth or not inner.lookahead:
            self.ancestry = _grown(self.ancestry, self.frontier, parents)
            self.frontier, states = tokens.shape[1], rows_at(self.states, parents)
            view = context.tree_view(self.ancestry, self.frontier)
            self.states, self.caches = inner.advance(target, states, tokens, view, self.caches)
        return inner.candidates(target, self.states, self.recent, context).best(self.width)


def _grown(ancestry: Array, frontier: int, parents: Array) -> Array:
    """Adds a level of nodes, whose `parents` count within the last `frontier` nodes."""
    size, width = parents.shape
    above = jnp.zeros((size, width, 0), bool)
    if frontier:
        above = jnp.take_along_axis(ancestry[:, -frontier:], parents[..., None], axis=1)
    itself = jnp.broadcast_to(jnp.eye(width, dtype=bool), (size, width, width))
    new = jnp.concatenate([above, itself], axis=-1)
    return jnp.concatenate([jnp.pad(ancestry, ((0, 0), (0, 0), (0, width))), new], axis=1)
