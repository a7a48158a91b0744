"""N-gram lookup: guesses that the text repeats what followed the same ending before."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specdec.drafters.base import Carry, Context, Drafter
from specdec.errors import whole_number
from specdec.families.target import Target
from specdec.memory.kind import Caches
from specdec.policy.draft import Draft


class NGram(Drafter):
    """Follows the latest of the longest matches, of `shortest` to `longest` tokens.

    >>> from specdec.testing import tiny_target
    >>> NGram(longest=2).check(tiny_target())
    """

    def __init__(self, shortest: int = 1, longest: int = 4):
        self.longest = whole_number("longest", longest, most=64)
        self.shortest = whole_number("shortest", shortest, least=0)

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        tokens, anchor = context.tokens, context.lengths[:, None]
        recent = latest(tokens, anchor, self.longest)
        length, end = longest_match(tokens, recent, jnp.zeros_like(anchor), anchor)

        # A match close to the anchor runs out of text; its continuation is then its own repeat.
        ahead = jnp.arange(context.draft_tokens) % jnp.maximum(anchor - end, 1)
        drafts = jnp.take_along_axis(tokens, end + 1 + ahead, axis=1, mode="clip")
        return Draft(drafts, jnp.broadcast_to(length >= self.shortest, drafts.shape)), caches


def latest(
    tokens: Int[Array, "batch length"], ends: Int[Array, "batch *rows"], count: int
) -> Int[Array, "batch *rows count"]:
    """The `count` tokens up to each of `ends`. The first stands for those before it."""
    columns = ends[..., None] + jnp.arange(1 - count, 1)
    flat = jnp.maximum(columns, 0).reshape(len(tokens), -1)
    return jnp.take_along_axis(tokens, flat, axis=1, mode="clip").reshape(columns.shape)


def longest_match(
    tokens: Int[Array, "batch length"],
    recent: Int[Array, "batch *rows count"],
    start: Int[Array, "batch *#rows"],
    anchor: Int[Array, "batch *#rows"],
) -> tuple[Int[Array, "batch *rows"], Int[Array, "batch *rows"]]:
    """The length and the end of the latest longest ending of `recent` in `tokens[start:anchor]`."""
    ends, tokens = jnp.arange(tokens.shape[1]), jnp.expand_dims(tokens, range(1, recent.ndim - 1))
    alive, matched = ends < anchor[..., None], 0 * ends
    for back in range(recent.shape[-1]):
        same = jnp.roll(tokens, back, axis=-1) == recent[..., -1 - back, None]
        alive &= same & (ends - back >= start[..., None])
        matched += alive
    return jnp.divmod((matched * len(ends) + ends).max(axis=-1), len(ends))
