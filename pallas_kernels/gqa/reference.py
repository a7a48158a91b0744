"""Paged grouped-query attention in plain XLA."""

import functools

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.online_softmax import attend_pages, take_pages


@functools.partial(jax.jit, static_argnames="scale")
def paged_gqa(
    q: Float[Array, "batch queries heads width"],
    k_pool: Float[Array, "pages page_size kv_heads*width"],
    v_pool: Float[Array, "pages page_size kv_heads*width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    key_starts: Int[Array, "batch queries"] | None,
    *,
    scale: float,
) -> tuple[Float[Array, "batch queries heads width"], Float[Array, "batch queries heads"]]:
    """Each run of `heads // kv_heads` query heads shares one key and value head."""
    batch, queries, _, width = q.shape
    kv_heads = k_pool.shape[2] // width

    def read(pages: Array) -> tuple[Array, Array]:
        shape = (batch, -1, kv_heads, width)
        return take_pages(k_pool, pages).reshape(shape), take_pages(v_pool, pages).reshape(shape)

    q = q.reshape(batch, queries, kv_heads, -1, width)
    return attend_pages(
        q, read, page_table, key_starts, key_limits, page_size=k_pool.shape[1], scale=scale
    )
