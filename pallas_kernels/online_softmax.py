"""The loop behind the XLA references: attention over a paged cache, a block of pages at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.products import einsum

# Long enough to amortise a turn of the loop, short enough that little of the last block is waste.
_BLOCK_KEYS = 128

type _State = tuple[Array, Array, Array]


def take_pages(
    pool: Float[Array, "pages page_size width"], pages: Int[Array, "batch n"]
) -> Float[Array, "batch keys width"]:
    """The slots of `pages`, end to end. An id outside the pool reads some page inside it."""
    slots = pool.at[pages].get(mode="clip", wrap_negative_indices=False)
    return slots.reshape(pages.shape[0], -1, pool.shape[-1])


def attend_pages(
    q: Float[Array, "batch queries kv_heads group width"],
    read: Callable[[Int[Array, "batch n"]], tuple[Array, Array]],
    page_table: Int[Array, "batch max_pages"],
    key_starts: Int[Array, "batch queries"] | None,
    key_limits: Int[Array, "batch queries"],
    *,
    page_size: int,
    scale: float,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """Softmax attention whose time follows the longest request, not the table or the pool.

    `read` maps page ids to their keys and values, each `[batch, keys, kv_heads, width]`.
    """
    batch, queries, kv_heads, group, _ = q.shape
    max_pages = page_table.shape[1]
    block_pages = min(max(_BLOCK_KEYS // page_size, 1), max_pages)
    block_keys = block_pages * page_size

    capacity = max_pages * page_size
    limits = jnp.minimum(key_limits, capacity)
    starts = jnp.zeros_like(limits) if key_starts is None else jnp.maximum(key_starts, 0)
    live = starts < limits
    begin = jnp.where(live, starts, capacity).min(axis=1, keepdims=True)
    end = jnp.where(live, limits, 0).max(axis=1, keepdims=True)
    first_page = begin // page_size
    blocks = -(-(end - first_page * page_size).max() // block_keys)
    q = q.transpose(0, 2, 1, 3, 4)

    def absorb(block: Array | int, state: _State | tuple[float, float, float]) -> _State:
        peak, total, acc = state
        page = first_page + block * block_pages
        keys, values = read(
            jnp.take_along_axis(page_table, page + jnp.arange(block_pages), axis=1, mode="clip")
        )
        position = page * page_size + jnp.arange(block_keys)
        seen = (starts[..., None] <= position[:, None]) & (position[:, None] < limits[..., None])
        scores = einsum("bhqgd,bshd->bhqgs", q, keys.astype(q.dtype), jnp.float32) * scale
        scores = jnp.where(seen[:, None, :, None], scores, -jnp.inf)
        # A weight of zero does not cancel the NaN that an unwritten slot may hold.
        written = (begin <= position) & (position < end)
        values = jnp.where(written[..., None, None], values.astype(q.dtype), 0)

        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        decay = jnp.exp(peak - new_peak)
        total = decay * total + weights.sum(axis=-1, keepdims=True)
        added = einsum("bhqgs,bshd->bhqgd", weights.astype(q.dtype), values, jnp.float32)
        return new_peak, total, decay * acc + added

    # The peak starts finite so that a row without keys never computes inf - inf.
    empty = (float(jnp.finfo(jnp.float32).min), 0.0, 0.0)
    # Under shard_map the carry must vary over the same mesh axes as a block's result.
    like = jax.eval_shape(absorb, 0, empty)
    state = tuple(jnp.full_like(x, fill) for x, fill in zip(like, empty, strict=True))
    peak, total, acc = lax.fori_loop(0, blocks, absorb, state)

    out = (acc / jnp.where(total == 0, 1.0, total)).astype(q.dtype)
    lse = peak + jnp.log(total)
    rows = (batch, queries, kv_heads * group)
    return out.swapaxes(1, 2).reshape(*rows, -1), lse.swapaxes(1, 2).reshape(rows)
