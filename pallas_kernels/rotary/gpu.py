"""Rotating and storing on Hopper: one launch, where XLA makes four in a row.

A warp takes one row's query head, or its key head together with that head's values. A thread has
both channels of every 32nd pair.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import hopper, threads
from pallas_kernels.backends import Shaped
from pallas_kernels.hopper import Ref
from pallas_kernels.rotary.operands import HeadNorms, Turns
from pallas_kernels.threads import WARP, WARPGROUP
from pallas_kernels.varying import varying_axes

_WARPS = WARPGROUP // WARP


def unsupported(heads: Shaped, k_pool: Shaped) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    if heads.dtype not in (jnp.bfloat16, jnp.float16) or k_pool.dtype != heads.dtype:
        return f"needs one 16-bit type, not {heads.dtype} heads and a {k_pool.dtype} cache"
    if heads.shape[2] % (2 * WARP):
        return f"needs a width of heads in {2 * WARP}s, not {heads.shape[2]}"
    if varying_axes((heads, k_pool)):  # Pallas cannot write such an array in place.
        return "needs check_vma=False on the shard_map that splits the cache"
    return None


@jax.jit
def rotate_and_store(
    heads: Array, turns: Turns, k_pool: Array, v_pool: Array, slots: Array, norms: HeadNorms | None
) -> tuple[Array, Array, Array]:
    """See `pallas_kernels.rotate_and_store`."""
    (rows, count, width), pools = heads.shape, (jax.new_ref(k_pool), jax.new_ref(v_pool))
    kv_heads = k_pool.shape[1] // width
    q = plgpu.kernel(
        functools.partial(_kernel, pools=pools, width=width),
        out_type=jax.ShapeDtypeStruct((rows, (count - 2 * kv_heads) * width), heads.dtype),
        grid=(rows * pl.cdiv(count - kv_heads, _WARPS),),
        grid_names=("block",),
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="rotate_and_store",
    )(heads.reshape(rows, -1), turns, slots, jax.tree.map(lambda x: x[None], norms))
    return q.reshape(rows, -1, width), jax.freeze(pools[0]), jax.freeze(pools[1])


def _kernel(
    heads: Ref,
    turns: Turns,
    slots: Ref,
    norms: HeadNorms | None,
    q: Ref,
    *,
    pools: tuple[Ref, Ref],
    width: int,
) -> None:
    q_heads, kv_heads, pairs = q.shape[1] // width, pools[0].shape[1] // width, turns.cos.shape[1]
    row, part = hopper.divide(lax.axis_index("block"), pl.cdiv(q_heads + kv_heads, _WARPS))
    wanted, lane = part * _WARPS + (threads.ids() >> 5), threads.ids() & (WARP - 1)
    head = jnp.minimum(wanted, q_heads + kv_heads - 1)
    own_pairs = [lane + first for first in range(0, width // 2, WARP)]

    def channels(apart: bool) -> list[Array]:
        """Of each pair, both. The channels that are kept count as pairs of neighbours."""
        split = pairs if apart else 0
        return [
            jnp.where(pair < split, pair + second * pairs, 2 * pair + second)
            for pair in own_pairs
            for second in (0, 1)
        ]

    sources, places = channels(not turns.interleaved), channels(True)
    x = [threads.load(heads, row, head * width + column) for column in sources]
    values = [threads.load(heads, row, (head + kv_heads) * width + column) for column in places]
    cosines, sines = (
        [threads.load(table, row, jnp.minimum(pair, pairs - 1)) for pair in own_pairs]
        for table in (turns.cos, turns.sin)
    )
    slot, is_query = slots[row], head < q_heads
    if norms is not None:
        x = _normed(x, sources, is_query, norms, lane)

    turned = []
    for pair, a, b, cos, sin in zip(own_pairs, x[::2], x[1::2], cosines, sines, strict=True):
        turned.append(jnp.where(pair < pairs, a * cos - b * sin, a))
        turned.append(jnp.where(pair < pairs, b * cos + a * sin, b))

    is_stored = ~is_query & (wanted == head) & (slot >= 0) & (slot < pools[0].shape[0])
    for column, own, value in zip(places, turned, values, strict=True):
        finite, place = jnp.abs(value) < jnp.inf, (head - q_heads) * width + column
        threads.store(q, row, head * width + column, own, is_query)
        threads.store(pools[0], slot, place, jnp.where(finite, own, jnp.nan), is_stored)
        threads.store(pools[1], slot, place, jnp.where(finite, value, 0), is_stored)


def _normed(
    x: list[Array], columns: list[Array], is_query: Array, norms: HeadNorms, lane: Array
) -> list[Array]:
    of_q, of_k = ([threads.load(w, 0, n) for n in columns] for w in (norms.queries, norms.keys))
    gains = [jnp.where(is_query, q, k) for q, k in zip(of_q, of_k, strict=True)]
    squares = sum((own * own for own in x[1:]), x[0] * x[0])
    for distance in (1, 2, 4, 8, 16):
        squares += threads.shuffle(squares, lane ^ distance)
    factor = lax.rsqrt(squares / (WARP * len(x)) + norms.eps)
    return [own * factor * (gain + norms.offset) for own, gain in zip(x, gains, strict=True)]
