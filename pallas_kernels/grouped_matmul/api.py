"""Grouped matmul: consecutive runs of rows, each times its own matrix."""

from functools import partial

import chex
import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Implementation, Kernels, choose
from pallas_kernels.quantized import Matrix, QuantizedMatrix

_KERNELS = Kernels("grouped_matmul", ("mosaic_gpu", "mosaic_tpu"))


def grouped_matmul(
    rows: Float[Array, "rows inputs"],
    matrices: Float[Array, "groups outputs inputs"] | QuantizedMatrix,
    group_sizes: Int[Array, "groups"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "rows outputs"]:
    """Multiplies the first `group_sizes[0]` rows by `matrices[0].T`, the next by the second, ...

    Rows after the last group give anything, NaN included. A matrix with no rows is never read.
    """
    groups, _, inputs = matrices.shape
    chex.assert_equal((groups, inputs), (len(group_sizes), rows.shape[1]))
    if not isinstance(matrices, QuantizedMatrix):
        chex.assert_type(rows, matrices.dtype)
    return _multiply(
        rows, matrices, group_sizes, choose(_KERNELS, implementation, rows, matrices).name
    )


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _multiply(rows: Array, matrices: Matrix, sizes: Array, backend: Implementation) -> Array:
    return _KERNELS.module(backend).grouped_matmul(rows, matrices, sizes)


def _forward(
    rows: Array, matrices: Matrix, sizes: Array, backend: Implementation
) -> tuple[Array, tuple]:
    return _multiply(rows, matrices, sizes, backend), (rows, matrices, sizes)


def _backward(backend: Implementation, saved: tuple, cotangent: Array) -> tuple[Array | None, ...]:
    rows, matrices, sizes = saved
    if isinstance(matrices, QuantizedMatrix):
        return jax.lax.ragged_dot(cotangent, matrices.dequantize(rows.dtype), sizes), None, None
    _, pull = jax.vjp(lambda x, w: jax.lax.ragged_dot(x, w.mT, sizes), rows, matrices)
    return *pull(cotangent), None


_multiply.defvjp(_forward, _backward)
