"""Sparse multi-head latent attention in plain XLA."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.merge import merge
from pallas_kernels.products import einsum

# Every query gathers keys of its own. This many at a time, over all queries, bounds the copy.
_GATHERED_KEYS = 2**18


@functools.partial(jax.jit, static_argnames=("scale", "value_width"))
def sparse_mla(
    q: Float[Array, "batch queries heads width"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    positions: Int[Array, "batch queries k"],
    *,
    scale: float,
    value_width: int,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """Attends to a block of entries at a time, as far as the last that is not empty."""
    (batch, queries, k), page_size = positions.shape, pool.shape[1]
    block = min(max(_GATHERED_KEYS // (batch * queries), 64), k)
    positions = jnp.where(positions < page_table.shape[1] * page_size, positions, -1)
    positions = jnp.pad(positions, ((0, 0), (0, 0), (0, -k % block)), constant_values=-1)

    def attend(index: Array | int) -> tuple[Array, Array]:
        chosen = lax.dynamic_slice_in_dim(positions, index * block, block, axis=2)
        page, slot = jnp.divmod(jnp.maximum(chosen, 0), page_size)
        page = page_table[jnp.arange(batch)[:, None, None], page]
        keys = pool.at[page, slot].get(mode="clip", wrap_negative_indices=False)
        # A weight of zero does not cancel the NaN that an unwritten slot may hold.
        keys = jnp.where(chosen[..., None] >= 0, keys.astype(q.dtype), 0)
        scores = einsum("bqhd,bqsd->bqhs", q, keys, jnp.float32) * scale
        scores = jnp.where(chosen[:, :, None] >= 0, scores, -jnp.inf)
        peak = scores.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
        weights = jnp.exp(scores - peak)
        total = weights.sum(axis=-1, keepdims=True)
        values = keys[..., :value_width]
        out = einsum("bqhs,bqsd->bqhd", weights.astype(q.dtype), values, jnp.float32)
        return out / jnp.where(total == 0, 1.0, total), (peak + jnp.log(total))[..., 0]

    def absorb(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        return merge(*(jnp.stack(pair) for pair in zip(state, attend(index), strict=True)))

    out, lse = attend(0)
    if block < k:
        last = jnp.where(positions >= 0, jnp.arange(positions.shape[2]), 0).max()
        out, lse = lax.fori_loop(1, last // block + 1, absorb, (out, lse))
    return out.astype(q.dtype), lse
