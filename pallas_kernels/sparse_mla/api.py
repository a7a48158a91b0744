"""Multi-head latent attention over a chosen set of positions for each query."""

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Choice, Implementation, Kernels, Shaped, choose

_KERNELS = Kernels("sparse_mla", ("mosaic_gpu", "mosaic_tpu"))


def sparse_mla(
    q: Float[Array, "batch queries heads width"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    positions: Int[Array, "batch queries k"],
    *,
    scale: float,
    value_width: int,
    filled: float = 1.0,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """`paged_mla`, with each query seeing only the keys at its own `positions`.

    Slots and table entries that no position names may hold anything, NaN and -1 included.

    Args:
        q: Queries, with the key up-projection already absorbed.
        pool: The cache. A slot is a key, and its first `value_width` columns are the value.
        page_table: Each request's pages, in order.
        positions: Counted within the request, in any order. An entry that is negative or beyond
            the table is empty. Empty entries may be anywhere, but cost least at a row's end.
        scale: Multiplies the scores before the softmax.
        value_width: The rank of the latent.
        filled: The share of a row's entries that are usually not empty. It changes only the speed.
        implementation: None picks the fastest that fits. A named one that cannot run raises.

    Returns:
        The output in `q`'s dtype, and the natural log of the softmax's denominator in float32.
        A query with no keys gives 0 and -inf.
    """
    choice = sparse_mla_implementation(
        q, pool, positions, value_width=value_width, implementation=implementation
    )
    chex.assert_shape(page_table, (q.shape[0], None))
    chex.assert_type([page_table, positions], jnp.int32)
    hint = {"filled": filled} if choice.name == "mosaic_gpu" else {}
    return _KERNELS.module(choice.name).sparse_mla(
        q, pool, page_table, positions, scale=float(scale), value_width=value_width, **hint
    )


def sparse_mla_implementation(
    q: Shaped,
    pool: Shaped,
    positions: Shaped,
    *,
    value_width: int,
    implementation: Implementation | None = None,
) -> Choice:
    """Says which back end `sparse_mla` runs for these shapes, and why not a faster one."""
    chex.assert_rank([q, pool], [4, 3])
    chex.assert_shape(pool, (None, None, q.shape[3]))
    chex.assert_shape(positions, (*q.shape[:2], None))
    chex.assert_scalar_in(value_width, 1, q.shape[3])
    return choose(_KERNELS, implementation, q, pool, positions, value_width=value_width)
