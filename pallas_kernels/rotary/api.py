"""All that lies between GQA's projections and its attention: norms, RoPE and the cache's write."""

import chex
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Choice, Implementation, Kernels, Shaped, choose
from pallas_kernels.rotary.operands import HeadNorms, Turns

_KERNELS = Kernels("rotary", ("mosaic_gpu",))


def rotate_and_store(
    heads: Float[Array, "rows all_heads width"],
    turns: Turns,
    k_pool: Float[Array, "pages page_size kv_heads*width"],
    v_pool: Float[Array, "pages page_size kv_heads*width"],
    slots: Int[Array, " rows"],
    *,
    norms: HeadNorms | None = None,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "rows heads width"], Array, Array]:
    """Gives the rotated queries, and the pools with the rotated keys and the values in them.

    A value that is not finite is stored as 0, and the same channel of its key as NaN. A mask hides
    a key from the queries that must not see it, whereas a weight of 0 would not cancel a NaN.

    Args:
        heads: Each row's queries, then its keys, then its values.
        k_pool: Like `v_pool`, it is written in place if it is donated.
        slots: Where each row goes, as `page * page_size + offset`, or -1 for nowhere.
        norms: The queries and the keys go through these first.
        implementation: None picks the fastest that fits. A named one that cannot run raises.
    """
    choice = rotary_implementation(heads, k_pool, implementation=implementation)
    chex.assert_trees_all_equal_shapes_and_dtypes(k_pool, v_pool)
    chex.assert_equal_shape_prefix([heads, turns.cos, turns.sin, slots], 1)
    pools = (pool.reshape(-1, pool.shape[2]) for pool in (k_pool, v_pool))
    q, keys, values = _KERNELS.module(choice.name).rotate_and_store(
        heads, turns, *pools, slots, norms
    )
    return q, keys.reshape(k_pool.shape), values.reshape(v_pool.shape)


def rotary_implementation(
    heads: Shaped, k_pool: Shaped, *, implementation: Implementation | None = None
) -> Choice:
    """The back end that `rotate_and_store` would run."""
    chex.assert_rank([heads, k_pool], 3)
    chex.assert_is_divisible(k_pool.shape[2], heads.shape[2])
    return choose(_KERNELS, implementation, heads, k_pool)
