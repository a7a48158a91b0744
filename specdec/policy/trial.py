"""What a policy is given: a round's drafts, and the odds on which they are judged."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from specdec.policy.cutoffs import Logits
from specdec.policy.draft import Draft
from specdec.policy.sampling import Purpose, is_penalized, keys_at, penalize, warp
from specdec.policy.settings import Settings


class Odds(NamedTuple):
    """Row 0 follows the anchor, and row i + 1 follows draft i. A greedy request's are 0 or 1.

    Where there is no draft to verify, `q` and `ratio` are 0. So a rule needs no case for padding,
    nor for the token that follows the last draft.

    Attributes:
        p: The target's distribution, after every setting.
        q: The one that the next draft came from. In a tree, whose drafts are not drawn, 0.
        ratio: p(x) / q(x) for each draft x. In a tree, p(x).

    >>> p, q = jnp.array([[[0.5, 0.5], [1.0, 0.0]]]), jnp.array([[[0.0, 1.0], [0.0, 0.0]]])
    >>> Odds(p, q, ratio=jnp.array([[0.5]])).residual.tolist()
    [[[0.5, 0.0], [1.0, 0.0]]]
    """

    p: Float[Array, "batch rows vocab"]
    q: Float[Array, "batch rows vocab"]
    ratio: Float[Array, "batch drafts"]

    @property
    def residual(self) -> Float[Array, "batch rows vocab"]:
        """What is left of p once q has had its turn."""
        return jnp.maximum(self.p - self.q, 0)


@dataclass(frozen=True)
class Trial:
    """The drafts of one round, and the requests that they are for.

    Attributes:
        tokens: Each request's prompt and output so far, then padding.
        lengths: The position of each anchor.
        settings: The fields of `SamplingParams` that are numbers, as arrays.
        state: The policy's own, one row a request.

    >>> draft = Draft(jnp.array([[8, 9]]), jnp.ones((1, 2), bool))
    >>> Trial(draft, jnp.array([[5, 6, 7]]), jnp.array([2]), settings=None).positions.tolist()
    [[3, 4, 5]]
    """

    draft: Draft
    tokens: Int[Array, "batch length"]
    lengths: Int[Array, "batch"]
    settings: Settings
    state: Any = None

    @property
    def positions(self) -> Int[Array, "batch rows"]:
        """Of the token that each row of the target's logits predicts."""
        return self.lengths[:, None] + 1 + self.draft.depths

    @property
    def keys(self) -> Key[Array, "batch drafts"]:
        """A random key for each draft, which neither the drafter nor the last token uses."""
        # Siblings in a tree share a position, so they go by their rows.
        places = self.lengths[:, None] + jnp.arange(1, 1 + self.draft.tokens.shape[1])
        return keys_at(self.settings, places, Purpose.ACCEPT)

    @property
    def uniform(self) -> Float[Array, "batch drafts"]:
        """A number from [0, 1) for each draft, from its key."""
        return jax.vmap(jax.vmap(jax.random.uniform))(self.keys)

    def warped(self, logits: Logits) -> Logits:
        """After the bias, the penalties, the temperature and the cut-offs."""
        settings, lengths, draft = self.settings, self.lengths, self.draft
        if settings.greedy_only:
            return logits

        def penalized() -> Logits:
            follows = draft.ancestry()[..., 1:]
            return penalize(logits, settings, self.tokens, lengths, draft.tokens, follows)

        return warp(
            jax.lax.cond(is_penalized(settings, lengths), penalized, lambda: logits), settings
        )

    def odds(self, logits: Logits) -> Odds:
        draft, vocab = self.draft, logits.shape[-1]
        samples, target = self.settings.samples[:, None, None], self.warped(logits)
        p = jnp.where(samples, jax.nn.softmax(target), jax.nn.one_hot(target.argmax(-1), vocab))
        q = drafted = jax.nn.one_hot(draft.tokens, vocab)
        if draft.logits is not None:
            columns = jnp.arange(vocab) if draft.vocab is None else draft.vocab
            drawn = (
                jnp.zeros_like(q).at[..., columns].set(jax.nn.softmax(draft.logits.astype("f4")))
            )
            q = jnp.where(samples & jnp.isfinite(drawn).all(axis=-1, keepdims=True), drawn, q)

        before = p[:, :-1] if draft.parents is None else draft.along(draft.parents + 1, p)
        ratio = (before * drafted).sum(axis=-1) / (q * drafted).sum(axis=-1)
        q = jnp.where(draft.valid[..., None] & (draft.parents is None), q, 0)
        # The rows after a draft that is not verified are padding, and may hold anything.
        p = jnp.where(jnp.pad(draft.valid, ((0, 0), (1, 0)), constant_values=True)[..., None], p, 0)
        return Odds(p, jnp.pad(q, ((0, 0), (0, 1), (0, 0))), jnp.where(draft.valid, ratio, 0))
