"""Products with a quantised matrix in plain XLA, which must widen it first."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import target_device
from pallas_kernels.dequantize.api import dequantize
from pallas_kernels.products import einsum
from pallas_kernels.quantized import Matrix, QuantizedMatrix
from pallas_kernels.varying import varying_like

_CPU_TILE, _TILE = 2**18, 2**27
"""The weights widened at once: what a CPU's cache holds, and elsewhere all but a head's."""


def is_whole(matrix: Matrix | jax.ShapeDtypeStruct) -> bool:
    """Whether it is on one device, or one rank's part under `shard_map`."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(matrix))
    return all(n == 1 or axis in m.manual_axes for m in meshes for axis, n in m.shape.items())


def widening_product(
    rows: Float[Array, "rows inputs"], matrix: QuantizedMatrix, dtype: DTypeLike
) -> Float[Array, "rows outputs"]:
    """`rows @ matrix.T`, for a tile of the outputs at a time."""
    (outputs, inputs), on_cpu = matrix.shape, target_device().platform == "cpu"
    tile = max((_CPU_TILE if on_cpu else _TILE) // inputs // 8, 1) * 8
    if outputs <= tile or not is_whole(matrix):
        return einsum("ri,oi->ro", rows, dequantize(matrix, rows.dtype), dtype)

    # A last tile that would overhang moves back, both as it is read and as it is written.
    def multiply(index: Array, out: Array) -> Array:
        def part(x: Array) -> Array:
            each = x.shape[-1] // outputs
            return lax.dynamic_slice_in_dim(x, index * tile * each, tile * each, axis=-1)

        weights = dequantize(jax.tree.map(part, matrix), rows.dtype)
        product = einsum("oi,ri->or", weights, rows, dtype)
        return lax.dynamic_update_slice_in_dim(out, product, index * tile, axis=0)

    out = varying_like(jnp.zeros((outputs, len(rows)), dtype), rows, *jax.tree.leaves(matrix))
    return lax.fori_loop(0, -(-outputs // tile), multiply, out).T
