"""What EAGLE and MTP share: drafting token by token on the drafter's own output.

Row t pairs a state at position t with token t + 1, and predicts token t + 2. The state is the
target's for committed rows, and the drafter's previous output for drafted ones.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec import loops
from specdec.drafters.base import Carry, Choice, Committed, Context, Draft
from specdec.drafters.head import NeuralDrafter
from specdec.models.transformer import Transformer
from specdec.models.view import Pools, View


class RecurrentDrafter(NeuralDrafter):
    lookahead = 1
    hidden: int

    def fuse(
        self, features: tuple[Float[Array, "batch rows target_hidden"], ...]
    ) -> Float[Array, "batch rows hidden"]:
        """The target's tapped states as one input state."""
        return features[0]

    def advance(
        self,
        target: Transformer,
        state: Float[Array, "batch rows hidden"],
        next_tokens: Int[Array, "batch rows"],
        view: View,
        pools: Pools,
    ) -> tuple[Float[Array, "batch rows hidden"], Pools]:
        """The forward pass. Its output is both the next step's state and `logits`' input."""
        raise NotImplementedError

    def init_carry(self, target: Transformer, batch: int) -> Carry:
        return jnp.zeros((batch, self.hidden), target.dtype)

    def extend(self, target: Transformer, pools: Pools, rows: Committed) -> tuple[Carry, Pools]:
        state = self.fuse(rows.features)
        state, pools = self.advance(target, state, rows.next_tokens, rows.view, pools)
        return rows.at_last(state), pools

    def propose(
        self, target: Transformer, pools: Pools, carry: Carry, context: Context
    ) -> tuple[Draft, Pools]:
        first = self.choose(context, self.logits(target, carry), 0)
        return self.draft_on(target, pools, carry, first, context)

    def draft_on(
        self,
        target: Transformer,
        pools: Pools,
        state: Float[Array, "batch hidden"],
        first: Choice,
        context: Context,
    ) -> tuple[Draft, Pools]:
        """Adds the later drafts to the first, which draft-extend's `state` gave."""

        def draft_one(newest: Any, index: Array) -> tuple[Any, Choice]:
            state, token, pools = newest
            view = context.view(index - 1, 1)
            state, pools = self.advance(target, state, token[:, None], view, pools)
            choice = self.choose(context, self.logits(target, state[:, 0]), index)
            return (state, choice[0], pools), choice

        indices = jnp.arange(1, context.draft_tokens)
        (_, _, pools), later = loops.scan(draft_one, (state[:, None], first[0], pools), indices)
        tokens, logits = (jnp.concatenate([a[None], b]) for a, b in zip(first, later, strict=True))
        return Draft.chain(tokens, logits, self.vocab), pools
