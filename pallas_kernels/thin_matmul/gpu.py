"""Thin matmul on Hopper, by the streaming kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.backends import Shaped
from pallas_kernels.quantized import Matrix
from pallas_kernels.streaming import kernel
from pallas_kernels.thin_matmul import reference
from pallas_kernels.varying import varying_like
from pallas_kernels.widening import is_whole

_MOST_ROWS = 64  # Every block reads all the rows, so with more the L2 cache becomes the limit.
_MOST_NORMED = 16  # Every block norms them too, which at this many barely beats a kernel of XLA's.


def unsupported(rows: Shaped, matrices: Sequence[Matrix | Shaped]) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    if not 0 < rows.shape[0] <= _MOST_ROWS:
        return f"needs 1 to {_MOST_ROWS} rows, not {rows.shape[0]}"
    first, *others = (jax.tree.map(lambda x: str(x.dtype), matrix) for matrix in matrices)
    if any(other != first for other in others):
        return "needs all matrices in one format"
    if not all(map(is_whole, matrices)):
        return "needs whole matrices, not ones on a mesh"
    return next(filter(None, (kernel.unsupported(rows, matrix) for matrix in matrices)), None)


@functools.partial(jax.jit, static_argnames=("eps", "offset", "gated", "dtype"))
def thin_matmul(
    rows: Array,
    matrices: Sequence[Matrix],
    gains: Array | None,
    residual: Array | None,
    ahead: Sequence[Matrix],
    *,
    eps: float,
    offset: float,
    gated: bool,
    dtype: jnp.dtype,
) -> Array:
    """See `pallas_kernels.thin_matmul`."""
    count, operands = len(rows), jax.tree.leaves((rows, matrices, gains, residual))
    height = count + -count % kernel.ALIGN
    # The kernel applies the gains before it knows the norm, for which float16 lacks the range.
    has_range = gains is not None and rows.dtype == gains.dtype == jnp.bfloat16
    if gains is not None and (height > _MOST_NORMED or not has_range):
        rows, gains = reference.rms_norm(rows, gains, eps, offset), None
    if height > kernel.ALIGN:  # The copy engine moves rows in eights, but fills up a lone eight.
        padding = (0, height - count), (0, 0)
        rows, residual = jax.tree.map(lambda x: jnp.pad(x, padding), (rows, residual))
    options: dict[str, Any] = {"gains": gains, "eps": eps, "offset": offset, "gated": gated}
    ahead = list(filter(is_whole, ahead))
    out = kernel.multiply(rows, matrices, height, dtype, residual=residual, ahead=ahead, **options)
    return varying_like(out[:count], *operands)
