"""Appending a verdict's tokens to their requests, and the report of that."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.memory.paged import NOWHERE
from specdec.policy.base import Policy
from specdec.policy.logprobs import Details, Scores
from specdec.policy.trial import Trial
from specdec.policy.verify import Verdict
from specdec.round.state import Requests, Status

UNVERIFIED, BROKEN = -1, -2


class Info(NamedTuple):
    """What one round did. The first `added` of `tokens` and `logprobs` are real.

    Attributes:
        accepted: How many of the added tokens were drafts.
        drafted: The drafts, with -1 for those that were not verified, or -2 if that was for NaN.
        status: Each request's `Status` afterwards.
        draft_logits: `Draft.logits`.
        fell_back: Whose index seed was invalid, so that the indexer ran. None with no IndexShare.
        details: More log-probabilities of `tokens`, if a request asks for them.
        scores: From a prefill, those of `Chunk.scored`.

    >>> from specdec import NGram, init, step, testing
    >>> models = testing.tiny_target(), NGram()
    >>> state = init(*models, [[1, 2, 3]], draft_tokens=3, greedy_only=True)
    >>> _, info = jax.jit(step, donate_argnums=2)(*models, state)
    >>> (info.added - info.accepted).tolist()  # the target's own token
    [1]
    """

    tokens: Int[Array, "*rounds batch slots"]
    logprobs: Float[Array, "*rounds batch slots"]
    added: Int[Array, "*rounds batch"]
    accepted: Int[Array, "*rounds batch"]
    drafted: Int[Array, "*rounds batch drafts"]
    status: Int[Array, "*rounds batch"]
    draft_logits: Float[Array, "*rounds batch drafts columns"] | None
    fell_back: Bool[Array, "*rounds batch"] | None = None
    details: Details | None = None
    scores: Scores | None = None


def commit(
    policy: Policy, requests: Requests, trial: Trial, verdict: Verdict, live: Bool[Array, "batch"]
) -> tuple[Requests, Info]:
    """Appends a verdict's tokens up to the first stop id or the cap."""
    slots, settings, draft = jnp.arange(verdict.tokens.shape[1]), requests.settings, trial.draft

    def first(flags: Array) -> Array:
        return jnp.where(flags & (slots <= verdict.accepted[:, None]), slots, NOWHERE - 1).min(1)

    def if_added(new: Array, old: Array) -> Array:
        return jax.vmap(jnp.where)(added > 0, new, old).astype(old.dtype)

    stop = first((verdict.tokens[..., None] == settings.stop_ids[:, None]).any(axis=-1))
    fault, room = first(~verdict.sound), settings.max_length - requests.lengths - 1
    added = live * jnp.stack([verdict.accepted + 1, stop + 1, fault, room]).min(axis=0)
    status = jnp.select(
        [~live, stop < added, added == room, added == fault],
        [requests.status, Status.STOP, Status.LENGTH, Status.ERROR],
        Status.RUNNING,
    ).astype(jnp.int32)

    places = jnp.where(slots < added[:, None], requests.lengths[:, None] + 1 + slots, NOWHERE)
    batch, updated = jnp.arange(len(live))[:, None], policy.update(trial, verdict.tokens, added)
    requests = requests.replace(
        tokens=requests.tokens.at[batch, places].set(verdict.tokens, mode="drop"),
        lengths=requests.lengths + added,
        status=status,
        policy_state=jax.tree.map(if_added, updated, requests.policy_state),
    )
    drafted = jnp.where(draft.valid, draft.tokens, UNVERIFIED - draft.broken)
    counts = added, jnp.minimum(verdict.accepted, added), drafted, status
    optional = draft.logits, draft.fell_back, verdict.details
    return requests, Info(verdict.tokens, verdict.logprobs, *counts, *optional)
