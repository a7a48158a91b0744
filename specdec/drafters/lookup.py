"""A head that points a drafter to the token which followed the same ending before.

One layer copies from its context poorly, and cannot draft the rare names outside its vocabulary
at all. Matching tokens does both for almost nothing, and the head learns when to trust the match.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.products import einsum
from specdec.drafters.candidates import Candidates
from specdec.drafters.ngram import longest_match
from specdec.families.target import Target
from specdec.layers.linear import Linear

MOST_MATCHED = 64


class Match(NamedTuple):
    """The `token` that followed the longest match, whose `length` is 0 if there is none.

    >>> tokens, recent = jnp.array([[4, 5, 6, 9, 5, 7, 4, 5]]), jnp.array([[4, 5]])
    >>> [x.tolist() for x in Match.of(tokens, recent, jnp.array([0]), jnp.array([7]))]
    [[6], [2]]
    """

    token: Int[Array, "batch *rows"]
    length: Int[Array, "batch *rows"]

    @classmethod
    def of(cls, tokens: Array, recent: Array, start: Array, anchor: Array) -> Self:
        """The arguments are those of `longest_match`."""
        length, end = longest_match(tokens, recent, start, anchor)
        after = jnp.take_along_axis(tokens, end.reshape(len(end), -1) + 1, axis=1, mode="clip")
        return cls(after.reshape(end.shape), length)


class Lookup(Linear):
    """From a state, a bonus for each length of match, inside the vocabulary and outside it."""

    def __init__(self, longest: int, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        super().__init__(hidden, 2 * longest, bias=True, rngs=rngs, dtype=dtype)

    def pointed(
        self, target: Target, state: Float[Array, "... hidden"], scores: Candidates, match: Match
    ) -> Candidates:
        """Adds the bonus. A token outside the vocabulary takes the last column's place."""
        columns = jnp.arange(scores.logits.shape[-1])
        ids = columns if scores.ids is None else scores.ids
        token, length = match.token[..., None], match.length[..., None]
        known = (ids == token).any(axis=-1, keepdims=True)
        here = jnp.where(known, ids == token, columns == columns[-1]) & (length > 0)

        bonus = jnp.take_along_axis(self(state), 2 * length - 2 + known, axis=-1, mode="clip")
        outside = einsum("...h,...h->...", state, target.head[match.token], jnp.float32)
        raised = jnp.where(known, scores.logits, outside[..., None]) + bonus
        return Candidates(jnp.where(here, raised, scores.logits), jnp.where(here, token, ids))
