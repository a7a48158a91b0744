"""Paged grouped-query attention (GQA)."""

import chex
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Choice, Implementation, Kernels, Shaped, choose
from pallas_kernels.checks import check_paging

_KERNELS = Kernels("gqa", ("mosaic_gpu", "mosaic_mma", "mosaic_tpu"))


def paged_gqa(
    q: Float[Array, "batch queries heads width"],
    k_pool: Float[Array, "pages page_size kv_heads*width"],
    v_pool: Float[Array, "pages page_size kv_heads*width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    *,
    scale: float,
    key_starts: Int[Array, "batch queries"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "batch queries heads width"], Float[Array, "batch queries heads"]]:
    """Attends to a paged cache of keys and values.

    Query `j` of request `b` sees the keys at `key_starts[b, j] <= s < key_limits[b, j]`, and key
    `s` is `k_pool[page_table[b, s // page_size], s % page_size]`. Slots and table entries outside
    the span of a request's queries may hold anything, NaN and -1 included.

    Args:
        q: Queries. Head `h` reads key and value head `h // (heads // kv_heads)`.
        k_pool: The keys, with a slot's heads side by side.
        v_pool: The values, laid out like the keys.
        page_table: Each request's pages, in order.
        key_limits: Where each query's keys end, in any order; 0 for a padding row.
        scale: A positive number that multiplies the scores before the softmax.
        key_starts: Where each query's keys begin, for a sliding window. None means 0.
        implementation: None picks the fastest that fits. A named one that cannot run raises.

    Returns:
        The output in `q`'s dtype, and the natural log of the softmax's denominator in float32.
        A query with no keys gives 0 and -inf.
    """
    choice = gqa_implementation(q, k_pool, implementation=implementation)
    chex.assert_equal_shape([k_pool, v_pool])
    chex.assert_type(v_pool, k_pool.dtype)
    chex.assert_scalar_positive(float(scale))
    check_paging(q, page_table, key_limits, key_starts)
    return _KERNELS.module(choice.name).paged_gqa(
        q, k_pool, v_pool, page_table, key_limits, key_starts, scale=float(scale)
    )


def gqa_implementation(
    q: Shaped, k_pool: Shaped, *, implementation: Implementation | None = None
) -> Choice:
    """Says which back end `paged_gqa` runs for these shapes, and why not a faster one."""
    chex.assert_rank([q, k_pool], [4, 3])
    heads, width = q.shape[2:]
    chex.assert_is_divisible(k_pool.shape[2], width)
    chex.assert_is_divisible(heads, k_pool.shape[2] // width)
    return choose(_KERNELS, implementation, q, k_pool)
