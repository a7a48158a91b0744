"""Multi-head latent attention with heads expanded, in Mosaic TPU.

An item is a tile of one head's queries. It expands each block of latents in vector memory, so
expanded keys never reach HBM, and its tile is tall so that doing this for each costs little.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Shaped
from pallas_kernels.mla import tpu as absorbed
from pallas_kernels.tpu import chip, stream
from pallas_kernels.tpu.chip import Ref
from pallas_kernels.tpu.softmax import Softmax

_TILE_QUERIES, _BLOCK_KEYS = 1024, 256


def unsupported(q: Shaped, up: Shaped, pool: Shaped, *, value_width: int) -> str | None:
    if not {nope := up.shape[1] - value_width, value_width} <= {128, 256}:
        return f"needs keys without position and values 128 or 256 wide, not {nope}, {value_width}"
    return absorbed.unsupported(jax.ShapeDtypeStruct((*q.shape[:3], pool.shape[2]), q.dtype), pool)


@functools.partial(jax.jit, static_argnames=("scale", "value_width"))
def expanded_mla(
    q: Float[Array, "batch queries heads nope+rope"],
    up: Float[Array, "heads nope+value_width rank"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    *,
    scale: float,
    value_width: int,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """See `pallas_kernels.expanded_mla`."""
    batch, queries, heads, width = q.shape
    tile = chip.round_up(pl.cdiv(queries, pl.cdiv(queries, _TILE_QUERIES)), chip.SUBLANES)
    q = chip.pad_axis(q.swapaxes(1, 2), 2, tile)
    limits = chip.pad_axis(jnp.clip(key_limits, 0, page_table.shape[1] * pool.shape[1]), 1, tile)
    ends = limits.reshape(batch, 1, -1, tile).max(axis=3).repeat(heads, axis=1)

    def tiled(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, tile, columns), lambda b, h, t: (b, h, t, 0))

    out, lse = stream.stream_call(
        "expanded_mla",
        functools.partial(_kernel, scale=scale),
        pools=[pool],
        page_table=page_table,
        block=_BLOCK_KEYS,
        begins=jnp.zeros_like(ends),
        ends=ends,
        inputs=[
            (q, tiled(width)),
            (up.astype(q.dtype), pl.BlockSpec((None, *up.shape[1:]), lambda b, h, t: (h, 0, 0))),
            (limits[..., None], pl.BlockSpec((None, tile, 1), lambda b, h, t: (b, t, 0))),
        ],
        outputs=[
            (jax.ShapeDtypeStruct((*q.shape[:3], columns), dtype), tiled(columns))
            for columns, dtype in ((value_width, q.dtype), (1, jnp.float32))
        ],
        scratch=[Softmax.scratch(tile, width=value_width)],
    )
    return out[:, :, :queries].swapaxes(1, 2), lse[:, :, :queries, 0].swapaxes(1, 2)


def _kernel(
    latents: stream.Stream,
    q: Ref,
    up: Ref,
    limits: Ref,
    out: Ref,
    lse: Ref,
    softmax: Softmax,
    *,
    scale: float,
) -> None:
    (tile, width), nope, rank = q.shape, up.shape[0] - out.shape[1], up.shape[1]

    def absorb(first: Array, block: Ref) -> None:
        # A weight of zero does not cancel the NaN that an unwritten slot may hold.
        written = first + chip.iota(block.shape, 0) < latents.end
        slots = jnp.where(written, block[...].astype(jnp.float32), 0).astype(q.dtype)
        expanded = chip.matmul(slots[:, :rank], up[...], transpose=True).astype(q.dtype)
        keys = jnp.concatenate([expanded[:, :nope], slots[:, rank : rank + width - nope]], axis=1)
        seen = first + chip.iota((tile, latents.block), 1) < limits[...]
        softmax.absorb(q[...], keys, expanded[:, nope:], seen, scale)

    softmax.reset()
    latents.for_each_block(absorb)
    softmax.finish(out, lse)
