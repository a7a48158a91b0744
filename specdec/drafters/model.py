"""A small language model as the drafter of a larger one with the same tokenizer."""

import jax.numpy as jnp
from jaxtyping import Array

from specdec.drafters.base import Carry, Committed, Context
from specdec.drafters.stepwise import Stepwise
from specdec.families.target import Target
from specdec.memory.declared import LayerSpec
from specdec.memory.kind import Caches
from specdec.memory.view import View
from specdec.policy.draft import Draft


class ModelDrafter(Stepwise):
    """Any `Target` as a drafter.

    >>> from specdec.testing import tiny_target
    >>> len(ModelDrafter(tiny_target(layers=1)).cache_spec)
    1
    """

    def __init__(self, model: Target):
        self.model = model

    @property
    def cache_spec(self) -> tuple[LayerSpec, ...]:
        return self.model.cache_spec

    def start(self, target: Target, carry: Carry, batch: int) -> Array:
        return super().start(self.model, None, batch)

    def extend(self, target: Target, caches: Caches, rows: Committed) -> tuple[Carry, Caches]:
        return None, self.model(rows.tokens, rows.view, caches)[1]

    def advance(
        self, target: Target, state: Array, tokens: Array, view: View, caches: Caches
    ) -> tuple[Array, Caches]:
        out, caches = self.model(tokens, view, caches)
        return out.hidden, caches

    def logits(self, target: Target, state: Array) -> Array:
        # Sizes of one family pad the same vocabulary to different lengths.
        return self.model.logits(state)[..., : target.config.vocab_size]

    def propose(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Draft, Caches]:
        draft, caches = super().propose(target, caches, carry, context)
        size = self.model.config.vocab_size
        vocab = jnp.arange(size) if size < target.config.vocab_size else None
        return draft.replace(vocab=vocab), caches
