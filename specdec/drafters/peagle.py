"""P-EAGLE: EAGLE-3 that drafts in one pass, from masks in place of its own states and tokens."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specdec.drafters.base import Carry, Context
from specdec.drafters.blockwise import Blockwise, Slots
from specdec.drafters.eagle3 import Eagle3, Eagle3Config
from specdec.families.target import Target
from specdec.layers.linear import random_matrix
from specdec.memory.kind import Caches
from specdec.memory.view import View


@dataclass(frozen=True, kw_only=True)
class PEagleConfig(Eagle3Config):
    mask_token_id: int
    drafts: int
    """How many it was trained for."""


class PEagle(Blockwise, Eagle3):
    config: PEagleConfig

    def __init__(self, config: PEagleConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
        Eagle3.__init__(self, config, rngs=rngs, dtype=dtype)
        self.default_draft_tokens = config.drafts
        tapped = len(config.taps) * config.target_hidden
        self.mask_hidden = nnx.Param(random_matrix((1, 1, tapped), rngs, dtype))

    def masked(
        self, target: Target, shape: tuple[int, int], view: View, caches: Caches
    ) -> tuple[Float[Array, "batch rows hidden"], Caches]:
        """A pass over `[batch, rows]` masks."""
        state = self.fuse(tuple(jnp.split(self.mask_hidden[...], len(self.taps), axis=-1)))
        states = jnp.broadcast_to(state, (*shape, self.hidden))
        tokens = jnp.full(shape, self.config.mask_token_id)
        return self.advance(target, states, tokens, view, caches)

    def slots(
        self, target: Target, caches: Caches, carry: Carry, context: Context
    ) -> tuple[Slots, Caches]:
        """The last real row gives the first draft, and each mask after it one more."""
        if not (masks := context.draft_tokens - 1):
            return carry[:, None], caches
        states, caches = self.masked(target, (len(carry), masks), context.view(0, masks), caches)
        return jnp.concatenate([carry[:, None], states], axis=1), caches
