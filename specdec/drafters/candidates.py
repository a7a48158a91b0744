"""A drafter's scores for the next token, which may cover other tokens in every row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.drafters.base import Context
from specdec.policy.cutoffs import shortlist


class Candidates(NamedTuple):
    """Logits, and the target id of each column: None if they are the target's ids in order.

    >>> odds = Candidates(jnp.log(jnp.array([[[0.1, 0.6, 0.3]]])), ids=jnp.array([4, 7, 9]))
    >>> odds.best(2)[1].tolist()
    [[[7, 9]]]
    """

    logits: Float[Array, "batch *rows columns"]
    ids: Int[Array, "*#rows columns"] | None = None

    def tokens(self, columns: Int[Array, "batch *rows count"]) -> Int[Array, "batch *rows count"]:
        if self.ids is None:
            return columns
        ids = jnp.broadcast_to(self.ids, self.logits.shape)
        return jnp.take_along_axis(ids, columns, axis=-1, mode="clip")

    def best(
        self, count: int
    ) -> tuple[Float[Array, "batch rows count"], Int[Array, "batch rows count"]]:
        """The log-probabilities and the ids of each row's likeliest."""
        logits, columns = shortlist(self.logits, count)
        return logits - jax.nn.logsumexp(self.logits, -1, keepdims=True), self.tokens(columns)

    def choose(
        self, context: Context, index: int | Array, vocab_size: int
    ) -> tuple[Int[Array, "batch *rows"], Float[Array, "batch *rows ids"]]:
        """`Context.choose`, with the choice as a target id.

        A `Draft` has one vocabulary, so logits whose ids differ by row are spread over all ids.
        """
        column, logits = context.choose(self.logits, index)
        token = self.tokens(column[..., None])[..., 0]
        if self.ids is None or self.ids.ndim == 1:
            return token, logits
        # A draft counts as broken by its first logit.
        absent = jnp.where(jnp.isnan(logits[..., :1]), jnp.nan, -jnp.inf)
        spread = jnp.broadcast_to(absent, (*token.shape, vocab_size)).astype(logits.dtype)
        return token, jnp.put_along_axis(spread, self.ids, logits, -1, inplace=False, mode="drop")
