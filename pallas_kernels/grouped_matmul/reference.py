"""Grouped matmul in plain XLA. Unlike `lax.ragged_dot` on a CPU, it skips the empty groups."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.products import einsum
from pallas_kernels.quantized import Matrix, QuantizedMatrix
from pallas_kernels.widening import widening_product


@jax.jit
def grouped_matmul(rows: Array, matrices: Matrix, group_sizes: Array) -> Array:
    count, groups = len(rows), len(group_sizes)
    tile = min(count, 128, max(8, 2 * count // groups))
    tiles = -(-group_sizes // tile)
    tile_ends, row_starts = jnp.cumsum(tiles), jnp.cumsum(group_sizes) - group_sizes
    padded = jnp.pad(rows, ((0, tile), (0, 0)))

    # A group's last tile spills into the rows of the next, which then overwrites them.
    def multiply(index: Array, out: Array) -> Array:
        group = (tile_ends <= index).sum()
        start = row_starts[group] + (index - tile_ends[group] + tiles[group]) * tile
        block = jax.lax.dynamic_slice_in_dim(padded, start, tile)
        matrix = jax.tree.map(lambda x: x[group], matrices)
        if isinstance(matrix, QuantizedMatrix):
            product = widening_product(block, matrix, rows.dtype)
        else:
            product = einsum("ri,oi->ro", block, matrix)
        return jax.lax.dynamic_update_slice_in_dim(out, product, start, axis=0)

    out = jnp.zeros_like(
        rows, shape=(count + tile, matrices.shape[1])
    )  # varies over ranks as they do
    return jax.lax.fori_loop(0, tile_ends[-1], multiply, out)[:count]
