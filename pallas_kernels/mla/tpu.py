"""Paged multi-head latent attention in Mosaic TPU."""

import functools

import jax
from jaxtyping import Array

from pallas_kernels.backends import Shaped
from pallas_kernels.tpu import attention, stream


def unsupported(q: Shaped, pool: Shaped, **_: object) -> str | None:
    if q.shape[3] > 1024:
        return f"needs latents at most 1024 wide, not {q.shape[3]}"
    return stream.unsupported(q, pool)


@functools.partial(jax.jit, static_argnames=("scale", "value_width"))
def paged_mla(
    q: Array, pool: Array, *paging: Array, scale: float, value_width: int
) -> tuple[Array, Array]:
    """One copy of a page serves as its keys and its values."""
    return attention.attend("paged_mla", q, [pool], *paging, scale=scale, value_width=value_width)
