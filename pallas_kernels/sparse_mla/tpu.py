"""Sparse multi-head latent attention in Mosaic TPU: one small copy for each chosen key.

Two neighbouring bfloat16 slots, or four FP8 ones, share their 32-bit words, and a copy cannot part
them. So a copy brings them all, and the kernel keeps the part that was chosen.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Shaped
from pallas_kernels.mla import tpu as dense
from pallas_kernels.tpu import chip, stream
from pallas_kernels.tpu.chip import Ref
from pallas_kernels.tpu.softmax import Softmax

_BLOCK_ENTRIES = 256


def unsupported(q: Shaped, pool: Shaped, positions: Shaped, **_: object) -> str | None:
    if q.shape[2] > 256 or positions.shape[2] > 2**14:
        return "needs at most 256 heads and 16,384 positions a query"
    return dense.unsupported(q, pool)


@functools.partial(jax.jit, static_argnames=("scale", "value_width"))
def sparse_mla(
    q: Float[Array, "batch queries heads width"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    positions: Int[Array, "batch queries k"],
    *,
    scale: float,
    value_width: int,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """An item is one query with all its heads. It stops at its last entry that is not empty."""
    rows, packed = q.shape[:3], 4 // pool.dtype.itemsize
    entries = min(chip.round_up(positions.shape[2], chip.LANES), _BLOCK_ENTRIES)

    positions = chip.pad_axis(positions, 2, entries, fill=-1)
    real = (positions >= 0) & (positions < page_table.shape[1] * pool.shape[1])
    used = jnp.where(real, 1 + jnp.arange(real.shape[2]), 0).max(axis=2)
    parts = jnp.where(real, positions % packed, -1)

    def by_query(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, *shape), lambda b, j: (b, j, 0, 0))

    out, lse = stream.stream_call(
        "sparse_mla",
        functools.partial(_kernel, scale=scale),
        pools=[pool],
        page_table=page_table,
        gather=stream.Gather(jnp.where(real, positions - parts, 0), run=packed),
        block=packed * entries,
        begins=jnp.zeros_like(used),
        ends=packed * used,
        inputs=[(x, by_query(*x.shape[2:])) for x in (q, parts.reshape(*rows[:2], -1, entries))],
        outputs=[
            (jax.ShapeDtypeStruct((*rows, columns), dtype), by_query(rows[2], columns))
            for columns, dtype in ((value_width, q.dtype), (1, jnp.float32))
        ],
        scratch=[Softmax.scratch(rows[2], width=value_width)],
    )
    return out, lse[..., 0]


def _kernel(
    chosen: stream.Stream,
    q: Ref,
    parts: Ref,
    out: Ref,
    lse: Ref,
    softmax: Softmax,
    *,
    scale: float,
) -> None:
    def absorb(first: Array, block: Ref) -> None:
        part = parts[pl.ds(lax.div(first, chosen.block), 1), :]
        keys = _pick(block[...], jnp.broadcast_to(part, (chip.LANES, part.shape[1])).T[:, :1])
        keys = keys.astype(q.dtype)
        softmax.absorb(q[...], keys, keys[:, : out.shape[1]], part >= 0, scale)

    softmax.reset()
    chosen.for_each_block(absorb)
    softmax.finish(out, lse)


def _pick(
    copied: Float[Array, "packed*entries width"], part: Int[Array, "entries 1"]
) -> Float[Array, "entries width"]:
    """Each entry's own slot in float32; zeros for an empty one, as no weight would cancel NaN."""
    words = pltpu.bitcast(copied, jnp.int32)
    if copied.dtype == jnp.bfloat16:
        # The even slot has the low bits, and a bfloat16 is the high bits of a float32.
        words = jnp.where(part == 0, words << 16, words & -(1 << 16))
    elif copied.dtype == jnp.float8_e4m3fn:
        words = _widened(words >> 8 * jnp.maximum(part, 0))
    return lax.bitcast_convert_type(jnp.where(part < 0, 0, words), jnp.float32)


def _widened(words: Array) -> Array:
    """The bits of the float32 that equals the FP8 number in each word's low byte."""
    size = words & 0x7F
    # Such a number's smallest are not normal, and a chip would flush them if they stayed so.
    small = lax.bitcast_convert_type(size.astype(jnp.float32) * 2**-9, jnp.int32)
    bits = jnp.where(size < 8, small, (size << 20) + (127 - 7 << 23))
    return jnp.where(size == 0x7F, -1, bits | (words & 0x80) << 24)
