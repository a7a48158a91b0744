"""A few rows' experts on Hopper, by two launches of the streaming kernel.

The tensor cores take eight rows as quickly as one. So an expert that any row chose multiplies them
all, and no row is sorted or moved.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.backends import Shaped
from pallas_kernels.quantized import Matrix
from pallas_kernels.streaming import kernel
from pallas_kernels.streaming.kernel import ALIGN, Items
from pallas_kernels.thin_experts.reference import mixed
from pallas_kernels.varying import varying_like

_MOST_ROWS = 16  # Every block reads all the rows, beside only 64 of a matrix.


def unsupported(rows: Shaped, matrices: Sequence[Matrix | Shaped]) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    if not 0 < rows.shape[0] <= _MOST_ROWS:
        return f"needs 1 to {_MOST_ROWS} rows, not {rows.shape[0]}"
    gate, up, _ = (jax.tree.map(lambda x: str(x.dtype), matrix) for matrix in matrices)
    if gate != up:
        return "needs gates and up projections in one format"
    return next(filter(None, (kernel.unsupported(rows, matrix) for matrix in matrices)), None)


@jax.jit
def thin_experts(rows: Array, chosen: Array, weights: Array, matrices: Sequence[Matrix]) -> Array:
    """See `pallas_kernels.thin_experts`."""
    (*wide, down), count, experts = matrices, len(rows), matrices[0].shape[0]
    height, index = count + -count % ALIGN, jnp.arange(min(chosen.size, experts))
    if height > ALIGN:  # The copy engine moves rows in eights, but fills up a lone eight.
        rows = jnp.pad(rows, ((0, height - count), (0, 0)))
    # The products are listed by choice or by expert, whichever is shorter. Most are skipped.
    if chosen.size < experts:
        items = jnp.where(chosen[..., None] == chosen.ravel(), index, len(index)).min(axis=2)
        groups = jnp.where(items.ravel() == index, chosen.ravel(), experts)
    else:
        items, groups = chosen, jnp.where((chosen.reshape(-1, 1) == index).any(0), index, experts)

    alike, own = Items(groups, jnp.zeros_like(index)), Items(groups, index * (height // ALIGN))
    inner = kernel.multiply(rows, wide, height, rows.dtype, items=alike, gated=True)
    results = kernel.multiply(inner, [down], height, rows.dtype, items=own)
    results = varying_like(results, rows, chosen, *jax.tree.leaves(matrices))
    return mixed(results[items * height + jnp.arange(count)[:, None]], weights, chosen < experts)
