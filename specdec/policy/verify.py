"""Verification: which drafts the target keeps, and the token that it adds after them.

Row 0 of the target's logits follows the anchor, and row i + 1 follows draft i.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.errors import SpecdecError
from specdec.policy import standard
from specdec.policy.base import Policy
from specdec.policy.cutoffs import Logits
from specdec.policy.logprobs import Details, details
from specdec.policy.sampling import Purpose, sample
from specdec.policy.trial import Trial


class Verdict(NamedTuple):
    """The accepted drafts and one token of the target's; `tokens` is padding after those.

    Attributes:
        path: The row of the target's logits that each token came from.
        logprobs: Under the target's own distribution, before any setting.
        sound: False where that row held NaN or no finite logit.
    """

    tokens: Int[Array, "batch slots"]
    accepted: Int[Array, "batch"]
    path: Int[Array, "batch slots"]
    logprobs: Float[Array, "batch slots"]
    sound: Bool[Array, "batch slots"]
    details: Details | None = None


def limited(policy: Policy, trial: Trial) -> Trial:
    """With only as many valid drafts as the request and the policy want verified."""
    draft = trial.draft
    if not draft.tokens.size:
        return trial
    wanted = draft.depths[:, 1:] <= trial.settings.draft_tokens[:, None]
    if (limit := policy.limit(trial)) is not None:
        wanted &= jnp.arange(draft.tokens.shape[1]) < jnp.reshape(limit, (-1, 1))
    return replace(trial, draft=draft.replace(valid=draft.valid & wanted))


def verify(
    policy: Policy, trial: Trial, logits: Logits, depth: int, detailed: bool = False
) -> Verdict:
    """Judges up to `depth` drafts."""
    processed = policy.process(trial, logits)
    if depth and policy.has_own("accept"):
        tokens, accepted, path = _by_own_rule(policy, trial, processed, depth)
    else:
        tokens, accepted, path = standard.judge(trial, processed, depth)

    along, batch = partial(trial.draft.along, path), jnp.arange(len(logits))[:, None]
    logprobs = logits[batch, path, tokens] - along(jax.nn.logsumexp(logits, axis=-1))
    # A policy may leave no token, or allow one that the target does not.
    judged = logprobs if processed is logits else along(logits.max(-1) + processed.max(-1))
    more = details(trial, logits, processed, tokens, path) if detailed else None
    return Verdict(tokens, accepted, path, logprobs, jnp.isfinite(judged), more)


def _by_own_rule(policy: Policy, trial: Trial, logits: Logits, depth: int) -> standard.Ruling:
    draft, odds, batch = trial.draft, trial.odds(logits), jnp.arange(len(logits))
    if draft.parents is not None and not policy.judges_trees:
        raise SpecdecError(f"{type(policy).__name__} judges chains, but the drafter gives a tree")
    asked, weights = policy.accept(trial, odds)
    if jnp.shape(asked) != batch.shape or jnp.shape(weights) != odds.p.shape:
        raise SpecdecError(
            f"accept must return arrays of shapes {batch.shape} and {odds.p.shape}, "
            f"got {jnp.shape(asked)} and {jnp.shape(weights)}"
        )

    # A draft that was not verified is never kept. Then, as where no weight is left, p decides.
    verified = jnp.pad(draft.valid, ((0, 0), (1, 0)), constant_values=True)
    leading = draft.ancestry()[batch, jnp.clip(asked, 0, draft.tokens.shape[1]).astype(jnp.int32)]
    row = jnp.where(leading & verified, jnp.arange(verified.shape[1]), 0).max(axis=1)
    weights = weights[batch, row]
    usable = (row == asked) & (weights.sum(axis=-1) > 0)
    weights = jnp.where(usable[:, None], weights, odds.p[batch, row])
    last, positions = jnp.log(weights / weights.sum(axis=-1, keepdims=True)), trial.positions
    token = sample(last[:, None], trial.settings, positions[batch, row, None], Purpose.CORRECT)

    path, accepted = draft.path_to(row, depth), positions[batch, row] - positions[:, 0]
    kept = jnp.take_along_axis(draft.tokens, jnp.roll(path, -1, axis=1) - 1, axis=1, mode="clip")
    return jnp.where(jnp.arange(depth + 1) < accepted[:, None], kept, token), accepted, path
