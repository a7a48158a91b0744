"""Grouped matmul in Mosaic TPU. Unlike `lax.ragged_dot`, it never transposes the matrices first."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Shaped
from pallas_kernels.quantized import QuantizedMatrix
from pallas_kernels.tpu import chip
from pallas_kernels.tpu.chip import Ref

_TILE_ROWS = 128
_BLOCK_OUTPUTS, _BLOCK_BYTES = 1024, 4 * 2**20


def unsupported(rows: Shaped, matrices: Shaped | QuantizedMatrix) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    if isinstance(matrices, QuantizedMatrix):
        return "needs matrices that are not quantised"
    return chip.unsupported(rows, matrices)


@jax.jit
def grouped_matmul(
    rows: Float[Array, "rows inputs"],
    matrices: Float[Array, "groups outputs inputs"],
    group_sizes: Int[Array, "groups"],
) -> Float[Array, "rows outputs"]:
    """Visits each pair of a tile of rows and a group that has rows in it, in order."""
    count, (groups, outputs, inputs) = len(rows), matrices.shape
    tile = min(count, _TILE_ROWS)
    fitting = _BLOCK_BYTES // chip.row_bytes(matrices) // chip.LANES * chip.LANES
    block = min(outputs, fitting, _BLOCK_OUTPUTS)

    ends = jnp.cumsum(group_sizes, dtype=jnp.int32)
    begins = ends - group_sizes
    visits = jnp.where(begins < ends, (ends - 1) // tile - begins // tile + 1, 0)
    visited = jnp.cumsum(visits)
    visit = jnp.arange(pl.cdiv(count, tile) + groups - 1)
    group = (visited[:-1] <= visit[:, None]).sum(axis=1)
    tiles = jnp.minimum((begins // tile - visited + visits)[group] + visit, (count - 1) // tile)

    [out] = chip.launch(
        "grouped_matmul",
        _kernel,
        (pl.cdiv(outputs, block), visited[-1]),
        [tiles, group, begins, ends],
        [
            (rows, pl.BlockSpec((tile, inputs), lambda n, v, t, *_: (t[v], 0))),
            (matrices, pl.BlockSpec((None, block, inputs), lambda n, v, t, g, *_: (g[v], n, 0))),
        ],
        [
            (
                jax.ShapeDtypeStruct((count, outputs), rows.dtype),
                pl.BlockSpec((tile, block), lambda n, v, t, *_: (t[v], n)),
            )
        ],
    )
    return out


def _kernel(
    tiles: Ref, groups: Ref, begins: Ref, ends: Ref, rows: Ref, matrix: Ref, out: Ref
) -> None:
    visit = pl.program_id(1)
    row, group = tiles[visit] * out.shape[0] + chip.iota(out.shape, 0), groups[visit]
    own = (begins[group] <= row) & (row < ends[group])
    product = chip.matmul(rows[...], matrix[...], transpose=True)
    # A tile stays in vector memory through its visits, and each fills in one group's rows.
    out[...] = jnp.where(own, product, out[...].astype(jnp.float32)).astype(out.dtype)
