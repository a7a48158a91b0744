"""From logits to distributions and draws.

A draw depends on the request's key, the token's position and the draw's purpose, and on nothing
else: not on the batch, the slot or the mesh.
"""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from specdec import loops
from specdec.settings import Settings

type Logits = Float[Array, "batch rows vocab"]


class Purpose(enum.IntEnum):
    DRAFT = 0
    ACCEPT = 1
    CORRECT = 2


def keys_at(
    settings: Settings, positions: Int[Array, "batch rows"], purpose: Purpose
) -> Key[Array, "batch rows"]:
    keys = jax.random.wrap_key_data(settings.key, impl="threefry2x32")
    fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))
    return fold(keys, positions * len(Purpose) + int(purpose))


def draw(
    logits: Logits, settings: Settings, positions: Int[Array, "batch rows"], purpose: Purpose
) -> Int[Array, "batch rows"]:
    """Samples the softmax of each row; in a greedy request, takes its argmax."""
    keys = keys_at(settings, positions, purpose)
    noise = jax.vmap(jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[-1:])))(keys)
    return jnp.argmax(logits + jnp.where(settings.samples[:, None, None], noise, 0), axis=-1)


def choose_draft(
    logits: Logits, settings: Settings, positions: Int[Array, "batch rows"]
) -> tuple[Int[Array, "batch rows"], Logits]:
    """Picks drafts, and returns with them the logits that they were really drawn from."""

    def sampled() -> tuple[Array, Array]:
        # Any draft distribution is lossless, so its cut-off need not be exact to the last bit.
        warped = warp(logits, settings, bits=16)
        return draw(warped, settings, positions, Purpose.DRAFT), warped

    logits = logits.astype(jnp.float32)
    return jax.lax.cond(settings.samples.any(), sampled, lambda: (logits.argmax(axis=-1), logits))


def warp(logits: Logits, settings: Settings, bits: int = 32) -> Logits:
    """Applies temperature, top-k and top-p. Greedy requests keep their logits."""
    samples, top_k, top_p, temperature = (
        x[:, None, None]
        for x in (settings.samples, settings.top_k, settings.top_p, settings.temperature)
    )
    # Subtracting the peak first keeps a tiny temperature from overflowing.
    gaps = (logits.max(axis=-1, keepdims=True) - logits) / jnp.where(samples, temperature, 1)
    by_count, by_mass = samples & (top_k > 0), samples & (top_p < 1)

    # Stage 0 is top-k and stage 1 top-p. One that no request asks for is skipped.
    def cut(stage: Array, gaps: Array) -> Array:
        weights = jnp.where(stage == 0, 1, jnp.exp(-gaps))
        wanted = jnp.where(stage == 0, top_k, top_p * weights.sum(axis=-1, keepdims=True))
        asked = jnp.where(stage == 0, by_count, by_mass)
        return _keep_nearest(gaps, weights, jnp.where(asked, wanted, jnp.inf), bits)

    gaps = jax.lax.fori_loop(1 - by_count.any(), 1 + by_mass.any(), cut, gaps)
    return jnp.where(samples, -gaps, logits)


def _keep_nearest(gaps: Logits, weights: Logits, wanted: Array, bits: int) -> Logits:
    """Keeps the smallest gaps whose weights reach `wanted`, and makes the others infinite.

    Sorting a vocabulary is slow. Non-negative floats order like their bit patterns, so this finds
    the leading `bits` of the cut-off instead, four at a time.
    """
    patterns = jax.lax.bitcast_convert_type(jnp.abs(gaps), jnp.uint32)
    digits = jnp.arange(1, 16, dtype=jnp.uint32)

    def refine(cut: Array, shift: Array) -> tuple[Array, None]:
        below = patterns[..., None, :] < (cut + (digits << shift))[..., None]
        short = jnp.where(below, weights[..., None, :], 0).sum(axis=-1) < wanted
        return cut + (short.sum(axis=-1, keepdims=True, dtype=jnp.uint32) << shift), None

    shifts = jnp.asarray(range(28, 31 - bits, -4), jnp.uint32)
    cut, _ = loops.scan(refine, jnp.zeros((*gaps.shape[:-1], 1), jnp.uint32), shifts)
    return jnp.where(patterns >> (32 - bits) <= cut >> (32 - bits), gaps, jnp.inf)


def penalize(
    logits: Logits,
    settings: Settings,
    tokens: Int[Array, "batch length"],
    lengths: Int[Array, "batch"],
    drafts: Int[Array, "batch drafts"],
    follows: Array,
) -> Logits:
    """Applies the penalties and the minimum length to the rows of one verification.

    A row's past is `tokens` up to the anchor at `lengths`, and then the `drafts` that `follows`
    (`[batch, rows, drafts]`) marks for it. Counts are taken afresh, so no round can skew them.
    """
    vocab = jnp.arange(logits.shape[-1])
    repetition = settings.repetition_penalty[:, None, None]
    frequency = settings.frequency_penalty[:, None, None]

    def count(ids: Array, counted: Array) -> Array:
        return jnp.zeros(len(vocab)).at[ids].add(counted.astype(jnp.float32), mode="drop")

    positions = jnp.arange(tokens.shape[1])
    known = positions <= lengths[:, None]
    in_prompt = positions < settings.prompt_length[:, None]
    drafted = jax.vmap(jax.vmap(count, (None, 0)))(drafts, follows)
    output = jax.vmap(count)(tokens, known & ~in_prompt)[:, None] + drafted
    seen = output + jax.vmap(count)(tokens, in_prompt)[:, None] > 0
    logits = jnp.where(
        seen, jnp.where(logits > 0, logits / repetition, logits * repetition), logits
    )

    early = (lengths[:, None] + 1 + follows.sum(axis=-1)) < settings.min_length[:, None]
    stops = (vocab == settings.stop_ids[..., None]).any(axis=1)
    return jnp.where(early[..., None] & stops[:, None], -jnp.inf, logits - frequency * output)


def is_penalized(settings: Settings, lengths: Int[Array, "batch"]) -> Array:
    """Whether `penalize` would change any request's logits."""
    penalties = (settings.repetition_penalty != 1) | (settings.frequency_penalty != 0)
    return (penalties | (lengths + 1 < settings.min_length)).any()
