"""A short name for a model's weights. Hand-offs and training runs store it, so it cannot change."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32


def fingerprint(models: Any) -> str:
    """Of every weight's shape and bits, whatever the mesh. No weight leaves its device."""
    weights = jax.tree.leaves(models)
    shapes = str([x.shape for x in weights]).encode()
    return hashlib.sha256(shapes + np.asarray(_sums(weights), "<u4").tobytes()).hexdigest()[:16]


@jax.jit
def _sums(weights: Sequence[Array]) -> UInt32[Array, "weights"]:
    """Being of integers, they are the same in any order of summation."""
    bits = (jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") for x in weights)
    return jnp.stack([x.sum(dtype=jnp.uint32) for x in bits])
