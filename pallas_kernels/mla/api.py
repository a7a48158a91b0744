"""Paged multi-head latent attention (MLA), in its absorbed form."""

import chex
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Choice, Implementation, Kernels, Shaped, choose
from pallas_kernels.checks import check_paging

_KERNELS = Kernels("mla", ("mosaic_gpu", "mosaic_mma", "mosaic_tpu"))


def paged_mla(
    q: Float[Array, "batch queries heads width"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    *,
    scale: float,
    value_width: int,
    key_starts: Int[Array, "batch queries"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """Attends to a paged cache of latents, which all heads share.

    Query `j` of request `b` sees the keys at `key_starts[b, j] <= s < key_limits[b, j]`, and key
    `s` is `pool[page_table[b, s // page_size], s % page_size]`. Slots and table entries outside
    the span of a request's queries may hold anything, NaN and -1 included.

    Args:
        q: Queries, with the key up-projection already absorbed.
        pool: The cache. A slot is a key, and its first `value_width` columns are the value.
        page_table: Each request's pages, in order.
        key_limits: Where each query's keys end, in any order; 0 for a padding row.
        scale: A positive number that multiplies the scores before the softmax.
        value_width: The rank of the latent.
        key_starts: Where each query's keys begin, for a sliding window. None means 0.
        implementation: None picks the fastest that fits. A named one that cannot run raises.

    Returns:
        The output in `q`'s dtype, and the natural log of the softmax's denominator in float32.
        A query with no keys gives 0 and -inf.
    """
    choice = mla_implementation(
        q, pool, value_width=value_width, key_starts=key_starts, implementation=implementation
    )
    chex.assert_scalar_positive(float(scale))
    check_paging(q, page_table, key_limits, key_starts)
    return _KERNELS.module(choice.name).paged_mla(
        q, pool, page_table, key_limits, key_starts, scale=float(scale), value_width=value_width
    )


def mla_implementation(
    q: Shaped,
    pool: Shaped,
    *,
    value_width: int,
    key_starts: Shaped | None = None,
    implementation: Implementation | None = None,
) -> Choice:
    """Says which back end `paged_mla` runs for these shapes, and why not a faster one."""
    chex.assert_rank([q, pool], [4, 3])
    chex.assert_shape(pool, (None, None, q.shape[3]))
    chex.assert_scalar_in(value_width, 1, q.shape[3])
    return choose(_KERNELS, implementation, q, pool, value_width=value_width, key_starts=key_starts)
