"""A quantised matrix, widened for a product with many rows."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import Implementation, Kernels, choose
from pallas_kernels.quantized import QuantizedMatrix

_KERNELS = Kernels("dequantize", ("mosaic_gpu",))


def dequantize(
    matrix: QuantizedMatrix, dtype: DTypeLike, *, implementation: Implementation | None = None
) -> Float[Array, "outputs inputs"]:
    """Exactly `matrix.dequantize(dtype)`, by a kernel where one fits."""
    if choose(_KERNELS, implementation, matrix, jnp.dtype(dtype)).name == "xla":
        return matrix.dequantize(dtype)
    return _KERNELS.module("mosaic_gpu").dequantize(jax.lax.stop_gradient(matrix))
