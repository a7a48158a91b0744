"""From logits to distributions and draws.

A draw depends on the request's key, the token's position and the draw's purpose, and on nothing
else: not on the batch, the slot or the mesh.
"""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Key

from pallas_kernels.backends import target_device
from specdec.policy import cutoffs
from specdec.policy.cutoffs import Logits
from specdec.policy.settings import Settings

_GROUP = 128


class Purpose(enum.IntEnum):
    DRAFT = 0
    ACCEPT = 1
    CORRECT = 2


def keys_at(
    settings: Settings, positions: Int[Array, "batch rows"], purpose: Purpose
) -> Key[Array, "batch rows"]:
    fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))
    return fold(settings.keys, positions * len(Purpose) + int(purpose))


def sample(
    logits: Logits, settings: Settings, positions: Int[Array, "batch rows"], purpose: Purpose
) -> Int[Array, "batch rows"]:
    """Samples the softmax of rows that peak near 0; in a greedy request, takes the argmax.

    It draws a group of ids and then one of them, since noise for every id costs more than all the
    rest of sampling. Unlike a running sum's, Gumbel's draws seldom change with rounding.
    """
    groups, samples = cutoffs.grouped(logits, _GROUP), settings.samples[:, None, None]
    count, size = groups.shape[-2:]
    gumbel = jax.vmap(jax.vmap(lambda key: jax.random.gumbel(key, (count + size,))))
    noise = jnp.where(samples, gumbel(keys_at(settings, positions, purpose)), 0)

    merit = jnp.where(samples, jnp.log(jnp.exp(groups).sum(axis=-1)), groups.max(axis=-1))
    return _pick(groups, merit + noise[..., :count], noise[..., count:])


def likeliest(logits: Logits) -> Int[Array, "batch rows"]:
    """The argmax. On a CPU it is found through maxima, which XLA takes several times as fast."""
    if target_device().platform != "cpu":
        return logits.argmax(axis=-1)
    groups = cutoffs.grouped(logits, _GROUP)
    return _pick(groups, groups.max(axis=-1), 0)


def _pick(groups: Array, merit: Array, noise: ArrayLike) -> Int[Array, "batch rows"]:
    """In the group of the highest merit, the id that is highest with `noise` added."""
    group = merit.argmax(axis=-1)
    members = jnp.take_along_axis(groups, group[..., None, None], axis=-2)[..., 0, :]
    return group * groups.shape[-1] + jnp.argmax(members + noise, axis=-1)


def sample_draft(
    logits: Logits, settings: Settings, positions: Int[Array, "batch rows"]
) -> tuple[Int[Array, "batch rows"], Logits]:
    """Picks drafts, and returns with them the logits that they were really drawn from."""

    def greedy() -> tuple[Array, Array]:
        return likeliest(logits), logits

    def sampled() -> tuple[Array, Array]:
        # Any draft distribution is lossless, so its cut-off need not be exact.
        warped = warp(logits, settings, exact=False)
        return sample(warped, settings, positions, Purpose.DRAFT), warped

    logits = logits.astype(jnp.float32)
    if settings.greedy_only:
        return greedy()
    return jax.lax.cond(settings.samples.any(), sampled, greedy)


def warp(logits: Logits, settings: Settings, *, exact: bool = True) -> Logits:
    """Applies the temperature and the cut-offs. A row then peaks at 0, unless it is greedy."""
    rule, uncut = cutoffs.Rule.of(settings), jnp.full_like(logits[..., :1], -jnp.inf, jnp.float32)
    if exact or target_device().platform == "cpu":
        peak, cut = jax.lax.cond(
            rule.cuts,
            lambda: (cutoffs.exact if exact else cutoffs.rough)(logits, rule),
            lambda: (logits.max(axis=-1, keepdims=True), uncut),
        )
    else:  # On an accelerator a branch takes as long as what it would skip.
        peak, cut = cutoffs.rough(logits, rule)
    # Subtracting the peak first keeps a tiny temperature from overflowing.
    scaled, least = (logits - peak) / rule.temperature, jnp.log(settings.min_p)[:, None, None]
    warped = jnp.where((logits < cut) | (scaled < least), -jnp.inf, scaled)
    return jnp.where(settings.samples[:, None, None], warped, logits)


def penalize(
    logits: Logits,
    settings: Settings,
    tokens: Int[Array, "batch length"],
    lengths: Int[Array, "batch"],
    drafts: Int[Array, "batch drafts"],
    follows: Array,
) -> Logits:
    """Applies the bias, the penalties and the minimum length to the rows of one verification.

    A row's past is `tokens` up to the anchor at `lengths`, and then the `drafts` that `follows`
    (`[batch, rows, drafts]`) marks for it. Counts are taken afresh, so no round can skew them.
    """
    vocab = jnp.arange(logits.shape[-1])
    repetition = settings.repetition_penalty[:, None, None]
    frequency = settings.frequency_penalty[:, None, None]
    presence = settings.presence_penalty[:, None, None]

    def count(ids: Array, counted: Array) -> Array:
        return jnp.zeros(len(vocab)).at[ids].add(counted.astype(jnp.float32), mode="drop")

    logits += jax.vmap(count)(settings.biased_ids, settings.biases)[:, None]

    positions = jnp.arange(tokens.shape[1])
    known = positions <= lengths[:, None]
    in_prompt = positions < settings.prompt_length[:, None]
    drafted = jax.vmap(jax.vmap(count, (None, 0)))(drafts, follows)
    output = jax.vmap(count)(tokens, known & ~in_prompt)[:, None] + drafted
    seen = output + jax.vmap(count)(tokens, in_prompt)[:, None] > 0
    logits = jnp.where(
        seen, jnp.where(logits > 0, logits / repetition, logits * repetition), logits
    )
    logits -= frequency * output + presence * (output > 0)

    early = (lengths[:, None] + 1 + follows.sum(axis=-1)) < settings.min_length[:, None]
    stops = (vocab == settings.stop_ids[..., None]).any(axis=1)
    return jnp.where(early[..., None] & stops[:, None], -jnp.inf, logits)


def is_penalized(settings: Settings, lengths: Int[Array, "batch"]) -> Array:
    """Whether `penalize` would change any request's logits."""
    penalties = (settings.repetition_penalty != 1) | (settings.frequency_penalty != 0)
    penalties |= (settings.presence_penalty != 0) | (settings.biased_ids[:, 0] >= 0)
    return (penalties | (lengths + 1 < settings.min_length)).any()
