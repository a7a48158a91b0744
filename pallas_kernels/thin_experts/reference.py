"""A few rows' experts in plain XLA, one row and one expert at a time."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.quantized import Matrix
from pallas_kernels.thin_matmul.reference import thin_matmul


@jax.jit
def thin_experts(rows: Array, chosen: Array, weights: Array, matrices: Sequence[Matrix]) -> Array:
    multiply = partial(thin_matmul, gains=None, residual=None, eps=0, offset=0, dtype=rows.dtype)

    def one(pair: tuple[Array, Array]) -> Array:
        row, expert = pair
        *wide, down = jax.tree.map(lambda x: x[expert], list(matrices))
        return multiply(multiply(row[None], wide, gated=True), [down], gated=False)

    results = jax.lax.map(one, (rows.repeat(chosen.shape[1], axis=0), chosen.ravel()))
    return mixed(results.reshape(*chosen.shape, -1), weights, chosen < matrices[0].shape[0])


def mixed(results: Array, weights: Array, real: Array) -> Array:
    """The weighted sum of `[rows, chosen, hidden]`. What is not `real` may hold anything."""
    terms = jnp.where(real[..., None], results, 0) * weights[..., None]
    return terms.sum(axis=1).astype(results.dtype)
