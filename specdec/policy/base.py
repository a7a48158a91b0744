"""The policy protocol: how logits become p, how many drafts are verified, and which are kept."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specdec.policy.cutoffs import Logits
from specdec.policy.trial import Odds, Trial


class Policy(nnx.Module):
    """The standard rule, and the base of every other. Each method is pure, and has a default.

    >>> class NeverZero(Policy):
    ...     def process(self, trial, logits):
    ...         return logits.at[..., 0].set(-jnp.inf)
    >>> NeverZero().keyed_by_round, NeverZero().has_own("process")
    (False, True)
    """

    judges_trees = False
    """Whether its own `accept` can judge a tree. It then gives the row of the last node kept."""

    @property
    def keyed_by_round(self) -> bool:
        """Whether a position gets new randomness in each round, or the same in all.

        The same is right only for a rule that never looks past its first rejection, and keeps a
        seed's tokens from depending on where rounds begin. So a rule of one's own gets new.
        """
        return self.has_own("accept") or self.has_own("limit")

    def init_state(self, batch: int) -> Any:
        """A pytree of boolean and 32-bit arrays, whose first axis is the batch."""
        return None

    def limit(self, trial: Trial) -> Int[Array, "batch"] | None:
        """How many of each request's drafts are verified; None for all.

        To stay exact, whether a draft is verified must not depend on it or on any later one.
        """
        return None

    def process(self, trial: Trial, logits: Logits) -> Logits:
        """Changes the target's logits, before the request's own settings do."""
        return logits

    def accept(
        self, trial: Trial, odds: Odds
    ) -> tuple[Int[Array, "batch"], Float[Array, "batch rows vocab"]]:
        """How many drafts are kept, and for each such count, the weights of the next token."""
        return jnp.cumprod(trial.uniform < odds.ratio, axis=1).sum(axis=1), odds.residual

    def update(
        self, trial: Trial, tokens: Int[Array, "batch slots"], added: Int[Array, "batch"]
    ) -> Any:
        """The state once the first `added` of `tokens` are output."""
        return trial.state

    def has_own(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Policy, method)
