"""Dense paged attention. MLA is the case of one KV head whose pool holds keys and values both."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.tpu import chip
from pallas_kernels.tpu.chip import Ref
from pallas_kernels.tpu.softmax import Softmax
from pallas_kernels.tpu.stream import Stream, stream_call

# These keep a tile's scores and state, and the buffers, to a few MiB of vector memory each.
_TILE_ROWS, _ROWS_OF_ALL_HEADS = 256, 1024
_BLOCK_KEYS, _BLOCK_BYTES = 512, 2**20


def attend(
    name: str,
    q: Float[Array, "batch queries heads width"],
    pools: Sequence[Float[Array, "pages page_size kv_heads*width"]],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    key_starts: Int[Array, "batch queries"] | None,
    *,
    scale: float,
    value_width: int,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """Keys come from the first pool and values from the last.

    A KV head's rows are all the queries of all its query heads, so verifying drafts reads each
    page once for a whole tile of them.
    """
    batch, queries, heads, width = q.shape
    _, page_size, slot_width = pools[0].shape
    kv_heads = slot_width // width
    group = heads // kv_heads
    rows = queries * group
    tiles = pl.cdiv(rows, min(_TILE_ROWS, pl.cdiv(_ROWS_OF_ALL_HEADS, kv_heads)))
    tile = chip.round_up(pl.cdiv(rows, tiles), chip.SUBLANES)
    block = min(_BLOCK_KEYS, _BLOCK_BYTES // (slot_width * q.dtype.itemsize))

    q = q.reshape(batch, queries, kv_heads, group, width).swapaxes(1, 2)
    q = chip.pad_axis(q.reshape(batch, kv_heads, rows, width), 2, tile)
    capacity = page_table.shape[1] * page_size
    bounds = jnp.stack([0 * key_limits if key_starts is None else key_starts, key_limits], axis=2)
    bounds = chip.pad_axis(jnp.clip(bounds, 0, capacity).repeat(group, axis=1), 1, tile)
    starts, limits = jnp.unstack(bounds.reshape(batch, -1, tile, 2), axis=3)

    def tiled(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, kv_heads, tile, columns), lambda b, t: (b, 0, t, 0))

    out, lse = stream_call(
        name,
        functools.partial(_kernel, scale=scale),
        pools=pools,
        page_table=page_table,
        block=chip.round_up(block, max(page_size, chip.LANES)),
        begins=jnp.where(starts < limits, starts, capacity).min(axis=2),
        ends=jnp.where(starts < limits, limits, 0).max(axis=2),
        inputs=[(q, tiled(width)), (bounds, pl.BlockSpec((None, tile, 2), lambda b, t: (b, t, 0)))],
        outputs=[
            (jax.ShapeDtypeStruct((*q.shape[:3], columns), dtype), tiled(columns))
            for columns, dtype in ((value_width, q.dtype), (1, jnp.float32))
        ],
        scratch=[Softmax.scratch(kv_heads, tile, width=value_width)],
    )

    def by_query(x: Array) -> Array:
        x = x[:, :, :rows].reshape(batch, kv_heads, queries, group, -1)
        return x.swapaxes(1, 2).reshape(batch, queries, heads, -1)

    return by_query(out), by_query(lse)[..., 0]


def _kernel(
    stream: Stream, q: Ref, bounds: Ref, out: Ref, lse: Ref, softmax: Softmax, *, scale: float
) -> None:
    kv_heads, tile, width = q.shape

    def absorb(first: Array, *buffers: Ref) -> None:
        keys, values = buffers[0], buffers[-1]

        # A weight of zero does not cancel the NaN that an unwritten slot may hold.
        @pl.when((first < stream.begin) | (stream.end < first + stream.block))
        def _() -> None:
            position = first + chip.iota(values.shape, 0)
            inside = (stream.begin <= position) & (position < stream.end)
            values[...] = jnp.where(inside, values[...].astype(jnp.float32), 0).astype(values.dtype)

        position = first + chip.iota((tile, stream.block), 1)
        seen = (bounds[:, :1] <= position) & (position < bounds[:, 1:])
        for head in range(kv_heads):
            k = chip.widen(keys[:, pl.ds(head * width, width)], q.dtype)
            v = chip.widen(values[:, pl.ds(head * width, out.shape[2])], q.dtype)
            softmax.head(head).absorb(q[head], k, v, seen, scale)

    softmax.reset()
    stream.for_each_block(absorb)
    softmax.finish(out, lse)
