"""EAGLE-2's dynamic tree, for any drafter that drafts token by token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specdec.drafters.base import Carry, Context, Drafter
from specdec.drafters.mtp import without_index_share
from specdec.drafters.stepwise import Stepwise
from specdec.drafters.wrapper import Wrapper
from specdec.errors import SpecdecError, whole_number
from specdec.families.target import Target
from specdec.memory.kind import Caches
from specdec.policy.draft import Draft
from specdec.policy.sampling import likeliest

MAX_WIDTH, MAX_NODES = 32, 512


def tree_shape(width: int, nodes: int) -> tuple[int, int]:
    return (
        whole_number("a tree's width", width, most=MAX_WIDTH),
        whole_number("a tree's nodes", nodes, most=MAX_NODES),
    )


class Tree(Wrapper[Stepwise]):
    """Drafts the likeliest continuations, not one chain. `draft_tokens` is the tree's depth.

    Each level gives `width` children to each of the `width` likeliest nodes of the last. Of all
    these, the `nodes` likeliest are verified.

    >>> from specdec.testing import tiny_drafter, tiny_target
    >>> Tree(tiny_drafter("eagle3", tiny_target()), width=2, nodes=6).taps
    (0, 1, 2)
    """

    def __init__(self, drafter: Drafter, width: int = 4, nodes: int = 24):
        if not isinstance(drafter, Stepwise):
            raise SpecdecError(
                "a tree needs a Stepwise drafter, such as EAGLE, EAGLE-3, MTP or a small model, "
                f"got {type(drafter).__name__}"
            )
        super().__init__(without_index_share(drafter))  # IndexShare is defined for chains alone.
        self.width, self.nodes = tree_shape(width, nodes)

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        inner, size, width = self.inner, len(context.tokens), self.width
        batch = jnp.arange(size)[:, None]

        # The frontier starts as the anchor alone. Candidates are numbered level after level.
        states = inner.start(target, carry, size)[:, None]
        scores, numbers = jnp.zeros((size, 1)), jnp.full((size, 1), -1)
        ancestry, frontier = jnp.zeros((size, 0, 0), bool), 0
        if not inner.lookahead:
            ancestry, frontier = jnp.ones((size, 1, 1), bool), 1
            view = context.tree_view(ancestry, 1)
            states, caches = inner.advance(target, states, context.anchor[:, None], view, caches)
        levels: list[tuple[Array, Array, Array]] = []
        while True:
            best, columns = _top(jax.nn.log_softmax(inner.logits(target, states)), width)
            tokens = inner.target_ids(columns).reshape(size, -1)
            # fmin, since NaN would outscore its parent.
            scores = (scores[..., None] + jnp.fmin(best, 0)).reshape(size, -1)
            first = sum(level[0].shape[1] for level in levels)
            levels.append((tokens, scores, jnp.repeat(numbers, width, axis=1)))
            if len(levels) == context.draft_tokens:
                break
            scores, kept = jax.lax.top_k(scores, width)
            numbers, ancestry = first + kept, _grown(ancestry, frontier, kept // width)
            view, frontier = context.tree_view(ancestry, width), width
            states, caches = inner.advance(
                target, states[batch, kept // width], tokens[batch, kept], view, caches
            )

        # No child outscores its parent and ties go to the earlier, so the best form a tree.
        tokens, scores, parents = (jnp.concatenate(x, axis=1) for x in zip(*levels, strict=True))
        chosen = jnp.sort(jax.lax.top_k(scores, min(self.nodes, scores.shape[1]))[1])
        is_parent = parents[batch, chosen, None] == chosen[:, None]
        parents = jnp.where(is_parent.any(axis=-1), is_parent.argmax(axis=-1), -1)
        return Draft(tokens[batch, chosen], jnp.ones(chosen.shape, bool), parents=parents), caches


def _top(x: Array, count: int) -> tuple[Array, Array]:
    """`lax.top_k` for a few of a whole vocabulary, where repeated argmax beats sorting."""
    values, columns = [], []
    for _ in range(count):
        values.append(x.max(axis=-1))
        columns.append(likeliest(x))
        x = jnp.where(jnp.arange(x.shape[-1]) == columns[-1][..., None], -jnp.inf, x)
    return jnp.stack(values, axis=-1), jnp.stack(columns, axis=-1)


def _grown(ancestry: Array, frontier: int, parents: Array) -> Array:
    """Adds a level of nodes, whose `parents` count within the last `frontier` nodes."""
    size, width = parents.shape
    above = jnp.zeros((size, width, 0), bool)
    if frontier:
        above = jnp.take_along_axis(ancestry[:, -frontier:], parents[..., None], axis=1)
    itself = jnp.broadcast_to(jnp.eye(width, dtype=bool), (size, width, width))
    new = jnp.concatenate([above, itself], axis=-1)
    return jnp.concatenate([jnp.pad(ancestry, ((0, 0), (0, 0), (0, width))), new], axis=1)
