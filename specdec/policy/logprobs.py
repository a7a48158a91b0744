"""The log-probabilities that only some requests ask for."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.families.target import Target
from specdec.policy.cutoffs import Logits, shortlist
from specdec.policy.params import MAX_TOP_LOGPROBS
from specdec.policy.trial import Trial


class Top(NamedTuple):
    """The likeliest tokens of each row, in order."""

    ids: Int[Array, "*rows top"]
    logprobs: Float[Array, "*rows top"]

    @classmethod
    def of(cls, logprobs: Logits) -> Self:
        best, ids = shortlist(logprobs, MAX_TOP_LOGPROBS)
        return cls(ids, best)


class Details(NamedTuple):
    """Of a verdict's tokens.

    Attributes:
        sampled: Their log-probabilities after the policy and every setting: 0 if greedy.
        top: Under the target's own distribution. Zeros if no request wants them.
    """

    sampled: Float[Array, "*rounds batch slots"]
    top: Top


class Scores(NamedTuple):
    """Of given tokens, under the target's own distribution."""

    logprobs: Float[Array, "*pieces rows"]
    top: Top


def details(
    trial: Trial,
    logits: Logits,
    processed: Logits,
    tokens: Int[Array, "batch slots"],
    path: Int[Array, "batch slots"],
) -> Details:
    """Speculation is exact, so a token has the law of its row's p, drafted or not."""
    settings, batch = trial.settings, jnp.arange(len(logits))[:, None]
    sampled = jnp.zeros(tokens.shape)
    if not settings.greedy_only:
        drawn = jax.nn.log_softmax(trial.warped(processed))[batch, path, tokens]
        sampled = jnp.where(settings.samples[:, None], drawn, 0)

    def top() -> Top:
        return Top.of(jax.nn.log_softmax(trial.draft.along(path, logits)))

    return Details(sampled, _only_if(settings.top_logprobs.any(), top))


def scores(
    target: Target, hidden: Float[Array, "pieces rows hidden"], tokens: Int[Array, "pieces rows"]
) -> Scores:
    """One piece at a time, as a whole chunk's logits take gigabytes. One of all -1 is skipped."""

    def of_piece(piece: tuple[Array, Array]) -> Scores:
        states, wanted = piece

        def found() -> Scores:
            logprobs = jax.nn.log_softmax(target.logits(states[None]))
            own = jnp.take_along_axis(logprobs, wanted[None, :, None], -1)[..., 0]
            return jax.tree.map(lambda x: x[0], Scores(own, Top.of(logprobs)))

        return _only_if((wanted >= 0).any(), found)

    return jax.lax.map(of_piece, (hidden, tokens))


def _only_if[T](wanted: Array, compute: Callable[[], T]) -> T:
    shapes = jax.eval_shape(compute)
    return jax.lax.cond(wanted, compute, lambda: jax.tree.map(jnp.zeros_like, shapes))
