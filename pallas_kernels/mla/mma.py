"""Paged multi-head latent attention on any NVIDIA card since Ampere."""

import functools

import jax
from jaxtyping import Array

from pallas_kernels.backends import Shaped
from pallas_kernels.gpu import mma, trial
from pallas_kernels.mla import reference


def unsupported(q: Shaped, pool: Shaped, *, value_width: int, **_: object) -> str | None:
    sizes = {"pools": 1, "value_width": value_width}
    objection = mma.unsupported(q, pool, **sizes)
    return objection or trial.objection(paged_mla, reference.paged_mla, q, pool, **sizes)


@functools.partial(jax.jit, static_argnames=("scale", "value_width"))
def paged_mla(
    q: Array, pool: Array, *paging: Array, scale: float, value_width: int
) -> tuple[Array, Array]:
    """One copy of a key serves as its value too."""
    return mma.attend("paged_mla", q, [pool], *paging, scale=scale, value_width=value_width)
