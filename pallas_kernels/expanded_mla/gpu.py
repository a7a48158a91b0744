"""Multi-head latent attention with heads expanded, on Hopper.

XLA expands a *stretch* of the cache at a time, so memory does not grow with the prompt, and a
kernel attends to it. A block takes 128 queries of one head. One warpgroup fetches keys and values,
and two take 64 queries each, so that one's softmax hides behind the other's matmuls.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.backends import Shaped
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.merge import merge
from pallas_kernels.online_softmax import take_pages
from pallas_kernels.varying import varying_like

_WIDTH, _ROTARY = 128, 64  # The first is that of values, and of keys without their rotary columns.
_QUERIES, _KEYS = 2 * TILE, 128
_STAGES = 2
_STRETCH_KEYS, _STRETCH_BYTES = 8192, 2**28


def unsupported(q: Shaped, up: Shaped, pool: Shaped, *, value_width: int) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    widths = q.shape[3], up.shape[1] - value_width, value_width
    if widths != (_WIDTH + _ROTARY, _WIDTH, _WIDTH):
        return "needs keys 192 wide, 128 without position, and values 128, not {}, {}, {}".format(
            *widths
        )
    return hopper.unsupported(q, pool)


class _Shared(NamedTuple):
    """A block's shared memory: buffers, then barriers."""

    q: Ref  # The output leaves through this too.
    q_rotary: Ref
    keys: Ref
    rotary: Ref
    values: Ref
    q_loaded: Ref
    keys_loaded: Ref
    values_loaded: Ref
    keys_used: Ref
    values_used: Ref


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
    (batch, queries, heads, _), rank = q.shape, up.shape[2]
    capacity, padding = page_table.shape[1] * TILE, (0, -queries % _QUERIES)
    affordable = _STRETCH_BYTES // (batch * heads * 2 * _WIDTH * q.dtype.itemsize)
    stretch = pl.cdiv(max(min(_STRETCH_KEYS, affordable, capacity), 1), _KEYS) * _KEYS
    rows = jnp.pad(q.reshape(batch, queries, -1), ((0, 0), padding, (0, 0)))
    limits = jnp.pad(jnp.clip(key_limits, 0, capacity), ((0, 0), padding))
    ends = limits.max(axis=1)

    def attend(first: Array | int) -> tuple[Array, Array]:
        pages = page_table.take(first // TILE + jnp.arange(stretch // TILE), axis=1, mode="clip")
        # A weight of zero would not cancel the NaN that an unwritten slot may hold.
        written = first + jnp.arange(stretch)[:, None] < ends[:, None, None]
        slots = jnp.where(written, take_pages(pool, pages).astype(q.dtype), 0)
        expanded = slots[..., :rank] @ up.astype(q.dtype).reshape(-1, rank).T
        rotary = slots[..., rank : rank + _ROTARY]
        out, lse = _attend(rows, expanded, rotary, jnp.clip(limits - first, 0, stretch), scale)
        return out.reshape(batch, -1, heads, value_width).astype(jnp.float32), lse.swapaxes(1, 2)

    def absorb(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        pairs = zip(state, attend(index * stretch), strict=True)
        return merge(*(jnp.stack(pair) for pair in pairs))

    out, lse = attend(0)
    if stretch < capacity:
        out, lse = lax.fori_loop(1, pl.cdiv(ends.max(), stretch), absorb, (out, lse))
    return out[:, :queries].astype(q.dtype), lse[:, :queries]


def _attend(
    q: Float[Array, "batch queries heads*192"],
    expanded: Float[Array, "batch keys heads*256"],
    rotary: Float[Array, "batch keys 64"],
    limits: Int[Array, "batch queries"],
    scale: float,
) -> tuple[Float[Array, "batch queries heads*128"], Float[Array, "batch heads queries"]]:
    (batch, queries), heads = limits.shape, expanded.shape[2] // (2 * _WIDTH)
    tiles = limits.reshape(batch, -1, _QUERIES)
    shared = _Shared(
        q=hopper.operand((2, TILE, _WIDTH), q.dtype),
        q_rotary=hopper.operand((2, TILE, _ROTARY), q.dtype),
        keys=hopper.operand((_STAGES, _KEYS, _WIDTH), q.dtype),
        rotary=hopper.operand((_STAGES, _KEYS, _ROTARY), q.dtype),
        values=hopper.operand((_STAGES, _KEYS, _WIDTH), q.dtype),
        q_loaded=plgpu.Barrier(num_arrivals=2, num_barriers=2),
        keys_loaded=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        values_loaded=plgpu.Barrier(num_barriers=_STAGES),
        keys_used=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        values_used=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
    )
    inputs = q, expanded, rotary, limits, tiles.min(axis=2), tiles.max(axis=2)
    results = plgpu.kernel(
        functools.partial(_kernel, scale=scale),
        out_type=(
            jax.ShapeDtypeStruct((batch, queries, heads * _WIDTH), q.dtype),
            jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32),
        ),
        scratch_types={"shared": shared},
        grid=(batch * heads * tiles.shape[1],),
        grid_names=("block",),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="expanded_mla",
    )(*inputs)
    return varying_like(results, *inputs)


def _kernel(*refs: Ref, shared: _Shared, scale: float) -> None:
    q, expanded, rotary, limits, lowest_limits, highest_limits, out, lse = refs
    # Neighbouring blocks take the same keys for different queries, and so share the L2 cache.
    rest, tile = hopper.divide(lax.axis_index("block"), lowest_limits.shape[1])
    request, head = hopper.divide(rest, lse.shape[1])
    warpgroup = lax.axis_index("warpgroup")
    steps = lax.div(highest_limits[request, tile] + _KEYS - 1, _KEYS)

    @pl.when(warpgroup == 2)
    def _fetch() -> None:
        plgpu.set_max_registers(40, action="decrease")

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage, span = lax.rem(step, _STAGES), hopper.chunk(step, _KEYS)
            keys, values = (
                expanded.at[request, span, hopper.chunk(2 * head + n, _WIDTH)] for n in range(2)
            )
            pl.when(step >= _STAGES)(lambda: plgpu.barrier_wait(shared.keys_used.at[stage]))
            for source, ring in ((keys, shared.keys), (rotary.at[request, span], shared.rotary)):
                plgpu.copy_gmem_to_smem(source, ring.at[stage], shared.keys_loaded.at[stage])
            pl.when(step >= _STAGES)(lambda: plgpu.barrier_wait(shared.values_used.at[stage]))
            plgpu.copy_gmem_to_smem(values, shared.values.at[stage], shared.values_loaded.at[stage])

    @pl.when(warpgroup < 2)
    def _compute() -> None:
        plgpu.set_max_registers(232, action="increase")
        rows = hopper.chunk(2 * tile + warpgroup, TILE)
        own_q, loaded = shared.q.at[warpgroup], shared.q_loaded.at[warpgroup]
        for ring, first in ((shared.q, 0), (shared.q_rotary, _WIDTH)):
            columns = pl.ds(pl.multiple_of(head * (_WIDTH + _ROTARY) + first, 64), ring.shape[2])
            plgpu.copy_gmem_to_smem(q.at[request, rows, columns], ring.at[warpgroup], loaded)
        own_limits = plgpu.load(limits.at[request, rows], layout=hopper.ROWS, optimized=False)
        bounds = own_limits, lowest_limits[request, tile]
        plgpu.barrier_wait(loaded)
        result, lse[request, head, rows] = _stream(shared, warpgroup, steps, *bounds, scale)
        hopper.sync_warps()  # None is still reading the queries that the output replaces.
        own_q[...] = result.astype(out.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(own_q, out.at[request, rows, hopper.chunk(head, _WIDTH)])
        plgpu.wait_smem_to_gmem(0)


def _stream(
    shared: _Shared,
    warpgroup: Array,
    steps: Array,
    limits: Int[Array, " tile"],
    lowest_limit: Array,
    scale: float,
) -> tuple[Float[Array, "tile width"], Float[Array, " tile"]]:
    """One warpgroup's output and lse."""

    def absorb(step: Array, state: tuple[hopper.Softmax, Array]) -> tuple[hopper.Softmax, Array]:
        softmax, acc = state
        stage, position, reused = lax.rem(step, _STAGES), step * _KEYS, step + _STAGES < steps

        def multiply(scores: Ref) -> None:
            for a, b in ((shared.q, shared.keys), (shared.q_rotary, shared.rotary)):
                plgpu.wgmma(scores, a.at[warpgroup], b.at[stage].transpose((1, 0)))

        plgpu.barrier_wait(shared.keys_loaded.at[stage])
        scores = pl.run_state(multiply)(plgpu.ACC.init(hopper.zero_tile(_KEYS)))
        plgpu.barrier_arrive(shared.keys_used.at[stage], predicate=reused)
        scores = hopper.mask_last_pages(scores, position, limits, lowest_limit)
        weights, decay, softmax = softmax.absorb(scores, scale)
        acc *= hopper.across(decay, _WIDTH)
        plgpu.barrier_wait(shared.values_loaded.at[stage])
        acc = hopper.matmul_add(acc, weights.astype(shared.values.dtype), shared.values.at[stage])
        plgpu.barrier_arrive(shared.values_used.at[stage], predicate=reused)
        return softmax, acc

    empty = hopper.Softmax.empty(), hopper.zero_tile(_WIDTH)
    softmax, acc = lax.fori_loop(0, steps, absorb, empty)
    reciprocal, lse = softmax.finish()
    return acc * hopper.across(reciprocal, _WIDTH), lse
