"""Argument checks that the paged operations share."""

import chex
import jax.numpy as jnp
from jaxtyping import Array


def check_paging(q: Array, page_table: Array, key_limits: Array, key_starts: Array | None) -> None:
    """Asserts one table row a request and one integer limit (and start) a query."""
    bounds = [key_limits] if key_starts is None else [key_limits, key_starts]
    chex.assert_shape(page_table, (q.shape[0], None))
    chex.assert_shape(bounds, q.shape[:2])
    chex.assert_type([page_table, *bounds], jnp.int32)
