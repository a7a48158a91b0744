"""Multi-head latent attention with heads expanded, in plain XLA."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.online_softmax import attend_pages, take_pages
from pallas_kernels.products import einsum


@functools.partial(jax.jit, static_argnames=("scale", "value_width"))
def expanded_mla(
    q: Float[Array, "batch queries heads nope+rope"],
    up: Float[Array, "heads nope+value_width rank"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    *,
    scale: float,
    value_width: int,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """Each block of latents is expanded as it is read."""
    heads, nope, rank = len(up), up.shape[1] - value_width, up.shape[2]

    def read(pages: Array) -> tuple[Array, Array]:
        slots = take_pages(pool, pages).astype(q.dtype)
        expanded = einsum("bsr,hdr->bshd", slots[..., :rank], up.astype(q.dtype))
        rotary = slots[:, :, None, rank : rank + q.shape[3] - nope].repeat(heads, axis=2)
        return jnp.concatenate([expanded[..., :nope], rotary], axis=3), expanded[..., nope:]

    return attend_pages(
        q[:, :, :, None], read, page_table, None, key_limits, page_size=pool.shape[1], scale=scale
    )
