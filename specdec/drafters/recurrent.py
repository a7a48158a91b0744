"""What EAGLE and MTP share: drafting token by token on the drafter's own output.

Row t pairs a state at position t with token t + 1, and predicts token t + 2. The state is the
target's for committed rows, and the drafter's previous output for drafted ones.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from specdec.drafters.base import Carry, Committed
from specdec.drafters.head import NeuralDrafter
from specdec.drafters.stepwise import Stepwise
from specdec.families.target import Target
from specdec.memory.kind import Caches


class RecurrentDrafter(NeuralDrafter, Stepwise):
    lookahead = 1
    hidden: int

    def fuse(
        self, features: tuple[Float[Array, "batch rows target_hidden"], ...]
    ) -> Float[Array, "batch rows hidden"]:
        """The target's tapped states as one input state."""
        return features[0]

    def init_carry(self, target: Target, batch: int) -> Carry:
        return jnp.zeros((batch, self.hidden), target.dtype)

    def extend(self, target: Target, caches: Caches, rows: Committed) -> tuple[Carry, Caches]:
        state = self.fuse(rows.features)
        state, caches = self.advance(target, state, rows.next_tokens, rows.view, caches)
        return rows.at_last(state), caches
