"""Multi-head latent attention for long runs of queries, with keys and values expanded to heads."""

import chex
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Choice, Implementation, Kernels, Shaped, choose
from pallas_kernels.checks import check_paging

_KERNELS = Kernels("expanded_mla", ("mosaic_gpu", "mosaic_tpu"))


def expanded_mla(
    q: Float[Array, "batch queries heads nope+rope"],
    up: Float[Array, "heads nope+value_width rank"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    *,
    scale: float,
    value_width: int,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """Attends to the cache of `paged_mla`, with the up-projection not absorbed.

    Expanding a key costs as much as some 170 queries save on it, so this is for prefill, with each
    request's queries in one row of the batch. Slots and table entries past all of a request's
    limits may hold anything, NaN and -1 included.

    Args:
        q: Queries: the columns without position, and then the rotary ones.
        up: Each head's projection from a latent to its key without position, and then its value.
        pool: The cache. A slot is a latent, a rotary key that all heads share, and any padding.
        page_table: Each request's pages, in order.
        key_limits: Where each query's keys end, in any order; 0 for a padding row.
        scale: A positive number that multiplies the scores before the softmax.
        value_width: The width of a head's value.
        implementation: None picks the fastest that fits. A named one that cannot run raises.

    Returns:
        The output in `q`'s dtype, and the natural log of the softmax's denominator in float32.
        A query with no keys gives 0 and -inf.
    """
    choice = expanded_mla_implementation(
        q, up, pool, value_width=value_width, implementation=implementation
    )
    chex.assert_scalar_positive(float(scale))
    check_paging(q, page_table, key_limits, None)
    return _KERNELS.module(choice.name).expanded_mla(
        q, up, pool, page_table, key_limits, scale=float(scale), value_width=value_width
    )


def expanded_mla_implementation(
    q: Shaped,
    up: Shaped,
    pool: Shaped,
    *,
    value_width: int,
    implementation: Implementation | None = None,
) -> Choice:
    """Says which back end `expanded_mla` runs for these shapes, and why not a faster one."""
    chex.assert_rank([q, up, pool], [4, 3, 3])
    chex.assert_shape(up, (q.shape[2], None, None))
    chex.assert_scalar_in(value_width, 1, up.shape[1] - 1)
    rope = q.shape[3] - (up.shape[1] - value_width)
    chex.assert_scalar_in(rope, 0, pool.shape[2] - up.shape[2])
    return choose(_KERNELS, implementation, q, up, pool, value_width=value_width)
