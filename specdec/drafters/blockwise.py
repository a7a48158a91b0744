"""Drafting a whole block in one pass. A drafter that says how to score it gets chains and trees."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.drafters.base import Carry, Choice, Context
from specdec.drafters.candidates import Candidates
from specdec.drafters.head import NeuralDrafter
from specdec.families.target import Target
from specdec.layers import loops
from specdec.memory.kind import Caches
from specdec.policy.draft import Draft

type Slots = Float[Array, "batch drafts hidden"]
type Following = Callable[[int | Array, Int[Array, "batch rows"]], Candidates]
"""Given a slot's index and some tokens that might come before it, what follows each."""


class Blockwise(NeuralDrafter):
    """The base of a drafter whose states do not depend on its drafts. Give it `slots`."""

    def slots(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Slots, Caches]:
        """The state that each draft is scored from."""
        raise NotImplementedError

    def following(self, target: Target, slots: Slots) -> Following | None:
        """None if a slot's scores ignore the token before it, and so are its `logits`."""
        return None

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        slots, caches = self.slots(target, caches, carry, context)
        return self.draft(target, slots, context), caches

    def draft(self, target: Target, slots: Slots, context: Context) -> Draft:
        indices, size = jnp.arange(context.draft_tokens), target.config.vocab_size
        if (following := self.following(target, slots)) is None:
            scores = Candidates(self.logits(target, slots), self.vocab)
            tokens, logits = scores.choose(context, indices, size)
            return Draft(tokens, jnp.ones(tokens.shape, bool), logits, self.vocab)

        def draft_one(previous: Array, index: Array) -> tuple[Array, Choice]:
            token, logits = following(index, previous).choose(context, index, size)
            return token, (token[:, 0], logits[:, 0])

        tokens, logits = loops.scan(draft_one, context.anchor[:, None], indices)[1]
        return Draft.chain(tokens, logits, self.vocab)
