"""Paged index scores in Mosaic TPU."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Shaped
from pallas_kernels.tpu import chip, stream
from pallas_kernels.tpu.chip import Ref

_TILE_QUERIES = 8
_BLOCK_KEYS = 1024
# An item's scores wait in vector memory, so a longer table is cut into stretches of this many.
_STRETCH_KEYS = 16 * _BLOCK_KEYS


def unsupported(q: Shaped, pool: Shaped) -> str | None:
    heads, width = q.shape[2:]
    if heads % 8 or heads > 128 or width > 256:
        return f"needs 8, 16, ... 128 heads at most 256 wide, not {heads} of {width}"
    return stream.unsupported(q, pool)


@jax.jit
def paged_index_scores(
    q: Float[Array, "batch queries heads width"],
    weights: Float[Array, "batch queries heads"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
) -> Float[Array, "batch queries max_pages*page_size"]:
    """An item is a tile of queries against a stretch of keys; no head's product reaches HBM."""
    batch, queries, heads, width = q.shape
    capacity = page_table.shape[1] * pool.shape[1]
    tile = min(queries, _TILE_QUERIES)
    stretch = min(chip.round_up(capacity, _BLOCK_KEYS), _STRETCH_KEYS)

    limits = chip.pad_axis(jnp.minimum(key_limits, capacity), 1, tile)
    begins = jnp.arange(0, capacity, stretch)
    ends = jnp.minimum(limits.reshape(batch, -1, tile).max(axis=2, keepdims=True), begins + stretch)

    def by_row(x: Array, rows: int, columns: int) -> tuple[Array, pl.BlockSpec]:
        spec = pl.BlockSpec((None, rows, columns), lambda b, t, _: (b, t, 0))
        return chip.pad_axis(x, 1, tile).reshape(batch, -1, columns), spec

    [scores] = stream.stream_call(
        "paged_index_scores",
        _kernel,
        pools=[pool],
        page_table=page_table,
        block=_BLOCK_KEYS,
        begins=jnp.broadcast_to(begins, ends.shape),
        ends=ends,
        inputs=[
            by_row(q, tile * heads, width),
            by_row(weights, tile * heads, 1),
            by_row(limits, tile, 1),
        ],
        outputs=[
            (
                jax.ShapeDtypeStruct((batch, queries, capacity), jnp.float32),
                pl.BlockSpec((None, tile, stretch), lambda *item: item),
            )
        ],
    )
    return scores


def _kernel(keys: stream.Stream, q: Ref, weights: Ref, limits: Ref, out: Ref) -> None:
    tile = out.shape[0]

    def score(first: Array, block: Ref) -> None:
        products = chip.matmul(q[...], chip.widen(block[...], q.dtype), transpose=True)
        scores = weights[...] * jnp.maximum(products, 0)
        scores = scores.reshape(tile, -1, _BLOCK_KEYS).sum(axis=1)
        seen = first + chip.iota(scores.shape, 1) < limits[...]
        columns = pl.ds(pl.multiple_of(first - keys.begin, _BLOCK_KEYS), _BLOCK_KEYS)
        out[:, columns] = jnp.where(seen, scores, -jnp.inf)

    out[...] = jnp.full(out.shape, -jnp.inf, jnp.float32)
    keys.for_each_block(score)
