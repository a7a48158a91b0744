"""Paged multi-head latent attention in plain XLA."""

import functools

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.online_softmax import attend_pages, take_pages


@functools.partial(jax.jit, static_argnames=("scale", "value_width"))
def paged_mla(
    q: Float[Array, "batch queries heads width"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    key_starts: Int[Array, "batch queries"] | None,
    *,
    scale: float,
    value_width: int,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """All heads share one key, whose first `value_width` columns are also the value."""

    def read(pages: Array) -> tuple[Array, Array]:
        latents = take_pages(pool, pages)[:, :, None]
        return latents, latents[..., :value_width]

    return attend_pages(
        q[:, :, None],
        read,
        page_table,
        key_starts,
        key_limits,
        page_size=pool.shape[1],
        scale=scale,
    )
