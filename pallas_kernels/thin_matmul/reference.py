"""Thin matmul in plain XLA."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.products import einsum
from pallas_kernels.quantized import Matrix, QuantizedMatrix
from pallas_kernels.widening import widening_product


def thin_matmul(
    rows: Array,
    matrices: Sequence[Matrix],
    gains: Array | None,
    residual: Array | None,
    *,
    eps: float,
    offset: float = 0,
    gated: bool,
    dtype: jnp.dtype,
) -> Array:
    if gains is not None:
        rows = rms_norm(rows, gains, eps, offset)
    products: list[Array] = []
    kind = jnp.float32 if gated or residual is not None or dtype != rows.dtype else dtype
    for matrix in matrices:
        if isinstance(matrix, QuantizedMatrix):
            # Or XLA could widen every matrix ahead of time, even ahead of a loop around this.
            rows, matrix, products = jax.lax.optimization_barrier((rows, matrix, products))
            products.append(widening_product(rows, matrix, kind))
        else:
            products.append(einsum("ri,oi->ro", rows, matrix, kind))
    out = jax.nn.silu(products[0]) * products[1] if gated else jnp.concatenate(products, axis=1)
    return (out if residual is None else out + residual).astype(dtype)


def rms_norm(rows: Array, gains: Array, eps: float, offset: float = 0) -> Array:
    wide = rows.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    gains = offset + gains.astype(jnp.float32) if offset else gains
    return (wide * gains).astype(rows.dtype)
