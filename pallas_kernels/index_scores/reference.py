"""Paged index scores in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.online_softmax import take_pages
from pallas_kernels.products import einsum

# Bounds the one large intermediate, which has a product for every head.
_BLOCK_KEYS = 2048


@jax.jit
def paged_index_scores(
    q: Float[Array, "batch queries heads width"],
    weights: Float[Array, "batch queries heads"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
) -> Float[Array, "batch queries max_pages*page_size"]:
    """Scores a block of pages at a time, as far as the longest request reaches."""
    max_pages, page_size = page_table.shape[1], pool.shape[1]
    block_pages = min(max(_BLOCK_KEYS // page_size, 1), max_pages)
    block_keys, capacity = block_pages * page_size, max_pages * page_size

    def score(page: Array | int) -> Array:
        keys = take_pages(pool, lax.dynamic_slice_in_dim(page_table, page, block_pages, axis=1))
        products = einsum("bqhd,bsd->bqhs", q, keys.astype(q.dtype), jnp.float32)
        scores = (weights[..., None] * jnp.maximum(products, 0)).sum(axis=2)
        seen = page * page_size + jnp.arange(block_keys) < key_limits[..., None]
        return jnp.where(seen, scores, -jnp.inf)

    def fill(block: Array, scores: Array) -> Array:
        page = jnp.minimum(block * block_pages, max_pages - block_pages)
        return lax.dynamic_update_slice_in_dim(scores, score(page), page * page_size, axis=2)

    if block_pages == max_pages:
        return score(0)
    # Under shard_map the carry must vary over the same mesh axes as a block's result.
    empty = jnp.full_like(jax.eval_shape(score, 0), -jnp.inf, shape=(*q.shape[:2], capacity))
    return lax.fori_loop(0, -(-jnp.minimum(key_limits.max(), capacity) // block_keys), fill, empty)
