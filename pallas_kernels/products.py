"""Matrix products in which float32 means float32."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array


def einsum(spec: str, a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    """`jnp.einsum` into `dtype`. By default, accelerators would round float32 operands."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=dtype)
