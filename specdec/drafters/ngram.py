"""N-gram lookup: guesses that the text repeats what followed the same ending before."""

import jax.numpy as jnp

from specdec.drafters.base import Carry, Context, Draft, Drafter
from specdec.models.transformer import Transformer
from specdec.models.view import Pools


class NGram(Drafter):
    """Follows the latest of the longest matches, of `shortest` to `longest` tokens."""

    def __init__(self, shortest: int = 1, longest: int = 4):
        self.shortest, self.longest = shortest, longest

    def propose(
        self, target: Transformer, pools: Pools, carry: Carry, context: Context
    ) -> tuple[Draft, Pools]:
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
        return Draft(drafts, jnp.broadcast_to(length >= self.shortest, drafts.shape)), pools
