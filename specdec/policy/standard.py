"""The standard rule: rejection sampling, fused so that it reads the logits as seldom as it can.

`Policy.accept` is the same rule, written to be read.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.policy.cutoffs import Logits
from specdec.policy.draft import Draft
from specdec.policy.sampling import Purpose, is_penalized, likeliest, sample
from specdec.policy.trial import Trial

type Ruling = tuple[Int[Array, "batch slots"], Int[Array, "batch"], Int[Array, "batch slots"]]
"""A `Verdict`'s tokens, its count of accepted drafts, and its path."""


def judge(trial: Trial, logits: Logits, depth: int) -> Ruling:
    draft, settings = trial.draft, trial.settings

    def greedy() -> Ruling:
        return _follow(likeliest(logits), draft, depth)

    def general() -> Ruling:
        target = trial.warped(logits)
        if draft.logits is None:
            return _follow(sample(target, settings, trial.positions, Purpose.CORRECT), draft, depth)
        return _rejection_sample(target, trial)

    if settings.greedy_only:
        return greedy()
    needed = settings.samples.any() | is_penalized(settings, trial.lengths)
    return jax.lax.cond(needed, general, greedy)


def _follow(wanted: Int[Array, "batch rows"], draft: Draft, depth: int) -> Ruling:
    """Accepts the drafts that equal the target's own picks.

    For drafts that were not drawn at random this is rejection sampling: draft x is kept with
    probability p(x), and otherwise the pick is a draw from p without x.
    """
    if draft.parents is None:
        matches = draft.valid & (draft.tokens == wanted[:, :-1])
        return wanted, _leading(matches), jnp.broadcast_to(jnp.arange(depth + 1), wanted.shape)

    picked = draft.tokens == jnp.take_along_axis(wanted, draft.parents + 1, axis=1)
    good = jnp.pad(picked & draft.valid, ((0, 0), (1, 0)), constant_values=True)
    ancestry = draft.ancestry()
    reached = jnp.where((good[:, None] | ~ancestry).all(axis=-1), draft.depths, -1)
    path = draft.path_to(reached.argmax(axis=-1), depth)
    return jnp.take_along_axis(wanted, path, axis=1), reached.max(axis=-1), path


def _rejection_sample(target: Logits, trial: Trial) -> Ruling:
    """Keeps draft x with probability p(x) / q(x), then draws from what is left of p."""
    draft, settings, positions = trial.draft, trial.settings, trial.positions
    assert draft.logits is not None
    batch, (_, rows, vocab) = jnp.arange(len(target)), target.shape
    proposal, columns = draft.logits.astype(jnp.float32), draft.tokens
    if draft.vocab is not None:
        columns = (draft.vocab == draft.tokens[..., None]).argmax(axis=-1)

    q_drafted = jnp.exp(_at(proposal, columns) - jax.nn.logsumexp(proposal, axis=-1))

    # Two plain reductions make one pass over the logits, where `logsumexp` and `argmax` take three.
    judged, ids = target[:, :-1], jnp.arange(vocab)
    own = _at(judged, draft.tokens)[..., None]
    lucky = trial.uniform * q_drafted * jnp.exp(judged).sum(axis=-1) < jnp.exp(own[..., 0])
    best = ~jnp.where(ids < draft.tokens[..., None], judged >= own, judged > own).any(axis=-1)
    accepted = _leading(draft.valid & jnp.where(settings.samples[:, None], lucky, best))

    # After the last valid draft nothing was rejected, and all of p is left. So it is, too, where
    # rounding leaves the difference empty.
    rejected = settings.samples & (accepted < _leading(draft.valid))
    p = jax.nn.softmax(target[batch, accepted])
    q = jax.nn.softmax(proposal[batch, jnp.minimum(accepted, rows - 2)])
    left = jnp.maximum(p - q if draft.vocab is None else p.at[:, draft.vocab].subtract(q), 0)
    mass = left.sum(axis=-1, keepdims=True)
    last = jnp.where(rejected[:, None] & (mass > 0), jnp.log(left / mass), target[batch, accepted])
    token = sample(last[:, None], settings, positions[batch, accepted, None], Purpose.CORRECT)

    path = jnp.broadcast_to(jnp.arange(rows), positions.shape)
    drafts = jnp.pad(draft.tokens.clip(0, vocab - 1), ((0, 0), (0, 1)))
    return jnp.where(path < accepted[:, None], drafts, token), accepted, path


def _at(logits: Logits, columns: Int[Array, "batch rows"]) -> Float[Array, "batch rows"]:
    return jnp.take_along_axis(logits, columns[..., None], axis=-1, mode="clip")[..., 0]


def _leading(flags: Bool[Array, "batch drafts"]) -> Int[Array, "batch"]:
    """How many are true before the first that is not."""
    count = flags.shape[1]
    return jnp.where(flags, count, jnp.arange(count)).min(axis=1, initial=count)
