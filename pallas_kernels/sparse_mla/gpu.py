"""Sparse MLA on Hopper.

A block takes 64 heads of one query and a part of its keys. Its two warpgroups gather 64 keys at a
time, two tiles ahead. The first scores each tile, and each accumulates half of the value columns.
An FP8 tile is widened into a buffer of its own before it is used.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper, threads
from pallas_kernels.backends import Shaped
from pallas_kernels.hopper import TILE, Ref, Softmax
from pallas_kernels.merge import merge
from pallas_kernels.varying import varying_like

_LATENT, _ROTARY = 512, 64
_HALF = _LATENT // 2
_STAGES = 2


def unsupported(q: Shaped, pool: Shaped, positions: Shaped, *, value_width: int) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    if (q.shape[3], value_width) != (_LATENT + _ROTARY, _LATENT):
        return f"needs keys 576 and values 512 wide, not {q.shape[3]} and {value_width}"
    return hopper.unsupported(q, pool)


class _Shared(NamedTuple):
    """A block's shared memory."""

    q_latent: Ref  # In two halves, through which the output leaves in the end.
    q_rotary: Ref
    keys: Ref
    widened: Ref  # Only for FP8.
    weights: Ref
    factors: Ref  # For each row, the softmax's decay; then the reciprocal of its total.
    q_loaded: Ref


@functools.partial(jax.jit, static_argnames=("scale", "value_width", "filled"))
def sparse_mla(
    q: Float[Array, "batch queries heads width"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    positions: Int[Array, "batch queries k"],
    *,
    scale: float,
    value_width: int,
    filled: float,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """See `pallas_kernels.sparse_mla`."""
    batch, queries, heads, width = q.shape
    rows, head_tiles = batch * queries, pl.cdiv(heads, TILE)
    # The copy engine moves rows in eights.
    padded = jnp.pad(q.reshape(rows, heads, width), ((0, 0), (0, -heads % 8), (0, 0)))
    slots = _slots(positions, page_table, pool.shape[0])
    tiles = jnp.where(slots >= 0, jnp.arange(slots.shape[1])[:, None] + 1, 0).max(axis=(1, 2))
    most = min(int(filled * slots.shape[1]) + 1, slots.shape[1])  # Empty parts must be merged too.
    parts = min(max(hopper.multiprocessors() // (rows * head_tiles), 1), most)
    fp8, ring = pool.dtype == hopper.FP8, (_STAGES, TILE, width)

    outs, lses = plgpu.kernel(
        functools.partial(_kernel, scale=scale),
        out_type=[
            jax.ShapeDtypeStruct((parts, *padded.shape[:2], _LATENT), q.dtype),
            jax.ShapeDtypeStruct((parts, rows, head_tiles * TILE), jnp.float32),
        ],
        scratch_types={
            "shared": _Shared(
                q_latent=hopper.operand((2, TILE, _HALF), q.dtype),
                q_rotary=hopper.operand((TILE, _ROTARY), q.dtype),
                keys=plgpu.SMEM(ring, pool.dtype) if fp8 else hopper.operand(ring, pool.dtype),
                widened=hopper.operand((TILE, width), q.dtype) if fp8 else None,
                weights=hopper.operand((TILE, TILE), q.dtype),
                factors=plgpu.SMEM((2, TILE), jnp.float32),
                q_loaded=plgpu.Barrier(num_arrivals=3),
            )
        },
        grid=(rows * parts * head_tiles,),
        grid_names=("block",),
        num_threads=2,
        thread_name="warpgroup",
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="sparse_mla",
    )(padded, pool.reshape(-1, width), slots, tiles)
    outs, lses = outs[:, :, :heads], lses[:, :, :heads]
    out, lse = (outs[0], lses[0]) if parts == 1 else merge(outs, lses)
    results = out.reshape(*q.shape[:3], value_width), lse.reshape(q.shape[:3])
    return varying_like(results, q, pool, page_table, positions)


def _slots(positions: Array, page_table: Array, pages: int) -> Int[Array, "rows tiles tile"]:
    """Where the positions are in the pool, or -1. Layers that share positions share this too."""
    batch, queries, k = positions.shape
    positions = jnp.pad(positions, ((0, 0), (0, 0), (0, -k % TILE)), constant_values=-1)
    index, within = jnp.divmod(positions.reshape(batch, -1), TILE)
    page = jnp.clip(jnp.take_along_axis(page_table, index, axis=1, mode="clip"), 0, pages - 1)
    real = (index >= 0) & (index < page_table.shape[1])
    return jnp.where(real, page * TILE + within, -1).reshape(batch * queries, -1, TILE)


def _kernel(*refs: Ref, shared: _Shared, scale: float) -> None:
    q, pool, slots, tiles, outs, lses = refs
    parts, half = outs.shape[0], lax.axis_index("warpgroup")
    # Neighbouring blocks take the same keys for different heads, and so share the L2 cache.
    rest, head_tile = hopper.divide(lax.axis_index("block"), lses.shape[2] // TILE)
    row, part = hopper.divide(rest, parts)
    heads, own_columns = hopper.chunk(head_tile, TILE), hopper.chunk(half, _HALF)
    fp8 = pool.dtype == hopper.FP8
    # A part is every `parts`-th tile, so that a short row is shared evenly too.
    count = lax.div(tiles[row] + parts - 1 - part, parts)

    def slots_at(turn: Array | int, layout: Any) -> Int[Array, " tile"]:
        tile = jnp.minimum(part + turn * parts, slots.shape[1] - 1)
        return plgpu.load(slots.at[row, tile], layout=layout, optimized=False)

    def fetch(turn: Array | int, wanted: Int[Array, " tile"]) -> None:
        tile = shared.keys.at[lax.rem(turn, _STAGES)]
        gather = threads.start_fp8_gather if fp8 else threads.start_gather
        pl.when(turn < count)(lambda: gather(pool, wanted, tile, half))
        threads.end_gathers()

    first_slots = [slots_at(turn, hopper.ROWS) for turn in range(_STAGES)]
    plgpu.copy_gmem_to_smem(
        q.at[row, heads, own_columns], shared.q_latent.at[half], shared.q_loaded
    )

    @pl.when(half == 0)
    def _() -> None:
        plgpu.copy_gmem_to_smem(q.at[row, heads, _LATENT:], shared.q_rotary, shared.q_loaded)

    for turn, wanted in enumerate(first_slots):
        fetch(turn, wanted)
    plgpu.barrier_wait(shared.q_loaded)

    def factor(which: int) -> Array:
        rows = plgpu.load(shared.factors.at[which], layout=hopper.ROWS, optimized=False)
        return hopper.across(rows, _HALF)

    def absorb(turn: Array, state: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        acc, softmax = state
        keys = shared.keys.at[lax.rem(turn, _STAGES)]
        threads.wait_for_gathers(but=_STAGES - 1)
        if fp8:
            threads.sync_block()
            rows = hopper.chunk(half, TILE // 2)
            hopper.widen_into(shared.widened.at[rows], keys.at[rows])
            keys = shared.widened
        plgpu.commit_smem()
        threads.sync_block()
        # After the fence, which would wait for them.
        present = slots_at(turn, hopper.MATRIX.reduce(0))
        later_slots = slots_at(turn + _STAGES, hopper.ROWS)

        def multiply(scores: Ref) -> None:
            for i in range(2):
                columns = keys.at[:, i * _HALF : (i + 1) * _HALF]
                plgpu.wgmma(scores, shared.q_latent.at[i], columns.transpose((1, 0)))
            plgpu.wgmma(scores, shared.q_rotary, keys.at[:, _LATENT:].transpose((1, 0)))

        def score() -> Softmax:
            scores = pl.run_state(multiply)(plgpu.ACC.init(hopper.zero_tile(TILE)))
            seen = plgpu.layout_cast(
                lax.broadcast_in_dim(present, (TILE, TILE), [1]), hopper.MATRIX
            )
            weights, decay, new = softmax.absorb(jnp.where(seen >= 0, scores, -jnp.inf), scale)
            shared.weights[...] = weights.astype(keys.dtype)
            shared.factors[0] = decay
            plgpu.commit_smem()
            return new

        softmax = lax.cond(half == 0, score, lambda: softmax)
        threads.sync_block()
        acc = hopper.matmul_add(acc * factor(0), shared.weights, keys.at[:, own_columns])
        threads.sync_block()
        fetch(turn + _STAGES, later_slots)
        return acc, softmax

    acc, softmax = lax.fori_loop(0, count, absorb, (hopper.zero_tile(_HALF), Softmax.empty()))

    @pl.when(half == 0)
    def _() -> None:
        shared.factors[1], lses[part, row, heads] = softmax.finish()

    threads.sync_block()
    staged = shared.q_latent.at[half]
    staged[...] = (acc * factor(1)).astype(staged.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged, outs.at[part, row, heads, own_columns])
    plgpu.wait_smem_to_gmem(0)
