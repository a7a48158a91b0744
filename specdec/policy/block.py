"""Block verification (Sun et al., 2024): drafts are judged as prefixes, not one by one."""

import itertools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.policy.base import Policy
from specdec.policy.trial import Odds, Trial


class BlockVerification(Policy):
    """Keeps the longest prefix that passes, so a likely draft can save an unlikely one before it.

    It is exact, and accepts at least as much as the standard rule: more if the drafts were drawn.

    >>> BlockVerification().keyed_by_round  # since it looks past a failure
    True
    """

    def accept(
        self, trial: Trial, odds: Odds
    ) -> tuple[Int[Array, "batch"], Float[Array, "batch rows vocab"]]:
        # Column i is the chance that the first i drafts are kept, given what they are.
        chances = itertools.accumulate(
            odds.ratio.T,
            lambda chance, ratio: jnp.minimum(chance * ratio, 1),
            initial=jnp.ones(len(odds.ratio)),
        )
        chance = jnp.stack(list(chances), axis=1)
        left = jnp.maximum(chance[..., None] * odds.p - odds.q, 0)

        # After the last valid draft q is 0, so that prefix passes with its own chance.
        mass = left.sum(axis=-1)
        passes = trial.uniform * (mass + 1 - chance)[:, 1:] < mass[:, 1:]
        return (passes * jnp.arange(1, passes.shape[1] + 1)).max(axis=1), left
