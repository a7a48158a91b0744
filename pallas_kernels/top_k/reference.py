"""Exact top-k in plain XLA: find the k-th score a few bits at a time, then keep what reaches it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

_DIGIT_BITS = 2
_NARROWEST = 2048


@functools.partial(jax.jit, static_argnames="k")
def top_k_positions(
    scores: Float[Array, "rows length"], limits: Int[Array, " rows"], *, k: int
) -> Int[Array, "rows k"]:
    """Works on the narrowest of a few widths that holds the longest row."""
    widths = [scores.shape[1]]
    while widths[0] >= 4 * _NARROWEST:
        widths.insert(0, widths[0] // 4)
    branches = [functools.partial(_select, width=width, k=k) for width in widths]
    return lax.switch((limits.max() > jnp.array(widths)).sum(), branches, scores, limits)


def _select(scores: Array, limits: Array, *, width: int, k: int) -> Int[Array, "rows k"]:
    scores = scores[:, :width]
    eligible = (jnp.arange(width) < limits[:, None]) & (scores > -jnp.inf)
    keys = jnp.where(eligible, _ordered(scores), 0)
    kth = _kth_highest(keys, k)[:, None]
    above, tied = keys > kth, eligible & (keys == kth)
    room = k - above.sum(axis=1, keepdims=True)
    taken = jnp.cumsum(above | (tied & (jnp.cumsum(tied, axis=1) <= room)), axis=1)
    positions = jax.vmap(jnp.searchsorted, (0, None))(taken, jnp.arange(1, k + 1))
    return jnp.where(positions < width, positions, -1)


def _ordered(scores: Float[Array, "..."]) -> UInt32[Array, "..."]:
    """Integers in the same order as the scores, with one value for both zeros."""
    bits, sign = lax.bitcast_convert_type(scores, jnp.uint32), jnp.uint32(1 << 31)
    return jnp.where(bits >= sign, -bits, bits | sign)


def _kth_highest(keys: UInt32[Array, "rows width"], k: int) -> UInt32[Array, " rows"]:
    """The highest number that `k` keys reach; 0 if none does."""
    digits = jnp.arange(1, 1 << _DIGIT_BITS, dtype=jnp.uint32)

    def refine(index: Array, prefix: Array) -> Array:
        shift = (32 - _DIGIT_BITS * (index + 1)).astype(jnp.uint32)
        trials = prefix[:, None] | digits << shift
        reached = (keys[:, None] >= trials[..., None]).sum(axis=2) >= k
        return prefix | reached.sum(axis=1, dtype=jnp.uint32) << shift

    return lax.fori_loop(0, 32 // _DIGIT_BITS, refine, jnp.zeros_like(keys[:, 0]))
