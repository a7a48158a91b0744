"""Paged grouped-query attention on any NVIDIA card since Ampere."""

import functools

import jax
from jaxtyping import Array

from pallas_kernels.backends import Shaped
from pallas_kernels.gpu import mma, trial
from pallas_kernels.gqa import reference


def unsupported(q: Shaped, k_pool: Shaped) -> str | None:
    objection = mma.unsupported(q, k_pool, pools=2, value_width=q.shape[3])
    return objection or trial.objection(paged_gqa, reference.paged_gqa, q, k_pool, pools=2)


@functools.partial(jax.jit, static_argnames="scale")
def paged_gqa(
    q: Array, k_pool: Array, v_pool: Array, *paging: Array, scale: float
) -> tuple[Array, Array]:
    """See `pallas_kernels.paged_gqa`."""
    pools = k_pool, v_pool
    return mma.attend("paged_gqa", q, pools, *paging, scale=scale, value_width=q.shape[3])
