"""Paged grouped-query attention in Mosaic TPU."""

import functools

import jax
from jaxtyping import Array

from pallas_kernels.backends import Shaped
from pallas_kernels.tpu import attention, stream


def unsupported(q: Shaped, k_pool: Shaped) -> str | None:
    if q.shape[3] not in (64, 128, 256):
        return f"needs heads 64, 128 or 256 wide, not {q.shape[3]}"
    if (size := k_pool.shape[2] * k_pool.dtype.itemsize) > 2**13:
        return f"needs at most 8 KiB of keys a token, not {size} bytes"
    return stream.unsupported(q, k_pool)


@functools.partial(jax.jit, static_argnames="scale")
def paged_gqa(
    q: Array, k_pool: Array, v_pool: Array, *paging: Array, scale: float
) -> tuple[Array, Array]:
    """One copy brings a page of every head, and the heads take turns at it."""
    pools = k_pool, v_pool
    return attention.attend("paged_gqa", q, pools, *paging, scale=scale, value_width=q.shape[3])
