"""N-gram lookup: guesses that the text repeats what followed the same ending before."""

import jax.numpy as jnp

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
        ends = jnp.arange(tokens.shape[1])
        alive, matched = ends < anchor, jnp.zeros_like(tokens)
        for back in range(self.longest):
            wanted = jnp.take_along_axis(tokens, jnp.maximum(anchor - back, 0), axis=1)
            alive &= (ends >= back) & (jnp.roll(tokens, back, axis=1) == wanted)
            matched += alive
        length, end = jnp.divmod((matched * len(ends) + ends).max(axis=1, keepdims=True), len(ends))

        # A match close to the anchor runs out of text; its continuation is then its own repeat.
        ahead = jnp.arange(context.draft_tokens) % jnp.maximum(anchor - end, 1)
        drafts = jnp.take_along_axis(tokens, end + 1 + ahead, axis=1, mode="clip")
        return Draft(drafts, jnp.broadcast_to(length >= self.shortest, drafts.shape)), caches
