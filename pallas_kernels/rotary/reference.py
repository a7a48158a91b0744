"""Rotating and storing in plain XLA."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.rotary.operands import HeadNorms, Turns
from pallas_kernels.thin_matmul.reference import rms_norm


def rotate_and_store(
    heads: Array, turns: Turns, k_pool: Array, v_pool: Array, slots: Array, norms: HeadNorms | None
) -> tuple[Array, Array, Array]:
    kv_heads = k_pool.shape[1] // heads.shape[2]
    q, keys, values = jnp.split(heads, [heads.shape[1] - n * kv_heads for n in (2, 1)], axis=1)
    if norms is not None:
        q = rms_norm(q, norms.queries, norms.eps, norms.offset)
        keys = rms_norm(keys, norms.keys, norms.eps, norms.offset)

    def stored(pool: Array, new: Array) -> Array:
        new = new.reshape(len(slots), -1).astype(pool.dtype)
        return pool.at[slots].set(new, mode="drop", wrap_negative_indices=False)

    finite = jnp.isfinite(values)
    keys, values = jnp.where(finite, rotated(keys, turns), jnp.nan), jnp.where(finite, values, 0)
    return rotated(q, turns), stored(k_pool, keys), stored(v_pool, values)


def rotated(x: Array, turns: Turns) -> Array:
    """For `[..., heads, width]`, where the turns are `[..., pairs]`."""
    cos, sin = turns.cos[..., None, :], turns.sin[..., None, :]
    x, kept = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    a, b = (x[..., ::2], x[..., 1::2]) if turns.interleaved else jnp.split(x, 2, axis=-1)
    turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)
    return jnp.concatenate([turned, kept], axis=-1) if kept.size else turned
