"""Paged GQA on Hopper, in one launch.

A block is one warpgroup. It takes a tile of rows, which are the query heads of one KV head for a
run of queries, and streams pages through a ring of buffers. Several blocks share a multiprocessor,
so one's softmax hides behind another's matmuls. When there are too few tiles to fill the card, the
blocks of a cluster divide a tile's pages between them and then merge their results.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.backends import Shaped
from pallas_kernels.hopper import TILE, Ref

# Measured: a third stage costs more in resident blocks than it gains.
_STAGES = 2


def unsupported(q: Shaped, k_pool: Shaped) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    if q.shape[3] not in (64, 128):
        return f"needs heads 64 or 128 wide, not {q.shape[3]}"
    return hopper.unsupported(q, k_pool)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """A tile's row `j * heads + h` is head `h` of query `j`."""

    heads: int
    queries: int
    splits: int


def _choose_tiling(q: Shaped, k_pool: Shaped, max_pages: int) -> _Tiling:
    batch, queries, heads, width = q.shape
    group = heads * width // k_pool.shape[2]
    tile_heads = max(n for n in range(1, TILE + 1) if group % n == 0)
    tile_queries = pl.cdiv(queries, pl.cdiv(queries, TILE // tile_heads))
    tiles = batch * (heads // tile_heads) * pl.cdiv(queries, tile_queries)
    most = min(2 * hopper.multiprocessors() // tiles, max_pages // 2)
    splits = max(n for n in (1, 2, 4, 8, 16) if n <= max(most, 1))
    return _Tiling(tile_heads, tile_queries, splits)


@functools.partial(jax.jit, static_argnames="scale")
def paged_gqa(
    q: Float[Array, "batch queries heads width"],
    k_pool: Float[Array, "pages page_size kv_heads*width"],
    v_pool: Float[Array, "pages page_size kv_heads*width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    key_starts: Int[Array, "batch queries"] | None,
    *,
    scale: float,
) -> tuple[Float[Array, "batch queries heads width"], Float[Array, "batch queries heads"]]:
    """See `pallas_kernels.paged_gqa`."""
    batch, queries, heads, width = q.shape
    tiling = _choose_tiling(q, k_pool, page_table.shape[1])
    grid = (batch, heads // tiling.heads, pl.cdiv(queries, tiling.queries))
    out_type = [jax.ShapeDtypeStruct(q.shape, q.dtype), _float32(*grid, TILE)]
    if tiling.splits > 1:
        parts = (*grid, tiling.splits, TILE)
        out_type += [_float32(*parts, width), _float32(*parts)]
    kernel = plgpu.kernel(
        functools.partial(_kernel, tiling=tiling, scale=scale),
        out_type=out_type,
        scratch_types={
            "rows": plgpu.SMEM((TILE, width), q.dtype),
            "keys": hopper.operand((_STAGES, TILE, width), q.dtype),
            "values": hopper.operand((_STAGES, TILE, width), q.dtype),
            "rows_loaded": plgpu.Barrier(num_arrivals=tiling.queries),
            "page_loaded": plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
            "parts_stored": (
                plgpu.ClusterBarrier(collective_axes=("split",)) if tiling.splits > 1 else None
            ),
        },
        # One axis, because only a CUDA grid's first may pass 65,535.
        grid=(grid[0] * grid[1] * grid[2],),
        grid_names=("tile",),
        cluster=(tiling.splits,),
        cluster_names=("split",),
        compiler_params=hopper.compiler_params(),
        kernel_name="paged_gqa",
    )
    bounds = (key_limits,) if key_starts is None else (key_limits, key_starts)
    out, lse, *_ = kernel(q, k_pool, v_pool, page_table, bounds)
    # XLA drops this when the caller has no use for the lse.
    lse = lse[..., : tiling.queries * tiling.heads].reshape(*grid[:2], -1, tiling.heads)
    lse = lse[:, :, :queries].swapaxes(1, 2).reshape(batch, queries, heads)
    return hopper.varying_like((out, lse), q, k_pool, v_pool, page_table, *bounds)


def _float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _kernel(
    q: Ref,
    k_pool: Ref,
    v_pool: Ref,
    table: Ref,
    bounds: tuple[Ref, ...],
    out: Ref,
    lse: Ref,
    *parts: Ref,
    rows: Ref,
    keys: Ref,
    values: Ref,
    rows_loaded: Ref,
    page_loaded: Ref,
    parts_stored: Ref,
    tiling: _Tiling,
    scale: float,
) -> None:
    _, queries, heads, width = q.shape
    _, head_tiles, query_tiles, _ = lse.shape
    # Tiles that read the same pages are neighbours, so all but one find them in the L2 cache.
    rest, query_tile = hopper.divide(lax.axis_index("tile"), query_tiles)
    request, head_tile = hopper.divide(rest, head_tiles)
    tile = (request, head_tile, query_tile)
    first_query, first_head = query_tile * tiling.queries, head_tile * tiling.heads
    kv_head = lax.div(first_head, heads * width // k_pool.shape[2])
    split = lax.axis_index("split")

    def heads_of(array: Ref, j: Array) -> Ref:
        query = jnp.minimum(first_query + j, queries - 1)
        return array.at[request, query, pl.ds(first_head, tiling.heads)]

    def rows_of(j: Array) -> Ref:
        return rows.at[pl.ds(j * tiling.heads, tiling.heads)]

    starts, limits, begin, end = _read_bounds(bounds, request, first_query, table.shape[1], tiling)

    @pl.loop(0, tiling.queries)
    def _(j: Array) -> None:
        plgpu.copy_gmem_to_smem(heads_of(q, j), rows_of(j), rows_loaded)

    # The blocks of a cluster take the tile's pages in turn.
    first_page = lax.div(begin, TILE) + split
    pages = jnp.maximum(lax.div(end + TILE - 1, TILE) - first_page, 0)
    steps = lax.div(pages + tiling.splits - 1, tiling.splits)

    def page_at(step: Array | int) -> Array:
        return hopper.page_id(table, request, first_page + step * tiling.splits, k_pool.shape[0])

    def fetch(step: Array | int, stage: Array | int, page: Array) -> None:
        @pl.when(step < steps)
        def _() -> None:
            for pool, ring in ((k_pool, keys), (v_pool, values)):
                source = pool.at[page, :, hopper.chunk(kv_head, width)]
                plgpu.copy_gmem_to_smem(source, ring.at[stage], page_loaded.at[stage])

    for step, page in enumerate([page_at(step) for step in range(_STAGES)]):
        fetch(step, step, page)
    plgpu.barrier_wait(rows_loaded)
    q_tile = plgpu.load(rows, layout=hopper.MATRIX, optimized=False)

    def absorb(step: Array, state: tuple[hopper.Softmax, Array]) -> tuple[hopper.Softmax, Array]:
        softmax, acc = state
        stage = lax.rem(step, _STAGES)
        position = (first_page + step * tiling.splits) * TILE
        next_page = page_at(step + _STAGES)
        plgpu.barrier_wait(page_loaded.at[stage])

        @pl.when((position < begin) | (end < position + TILE))
        def _() -> None:
            hopper.clear_slots(values.at[stage], begin - position, end - position)
            plgpu.commit_smem()

        scores = hopper.matmul_add(hopper.zero_tile(TILE), q_tile, keys.at[stage].transpose((1, 0)))
        scores = hopper.mask_scores(scores, position, starts, limits)
        weights, decay, softmax = softmax.absorb(scores, scale)
        acc *= hopper.across(decay, width)
        acc = hopper.matmul_add(acc, weights.astype(q.dtype), values.at[stage])
        fetch(step + _STAGES, stage, next_page)
        return softmax, acc

    empty = hopper.Softmax.empty(), hopper.zero_tile(width)
    softmax, acc = lax.fori_loop(0, steps, absorb, empty)
    reciprocal, tile_lse = softmax.finish()
    acc *= hopper.across(reciprocal, width)
    live_queries = jnp.minimum(queries - first_query, tiling.queries)

    if tiling.splits == 1:
        lse[tile] = tile_lse
        hopper.store_unswizzled(rows, acc.astype(out.dtype))
        plgpu.commit_smem()

        @pl.loop(0, live_queries)
        def _(j: Array) -> None:
            plgpu.copy_smem_to_gmem(rows_of(j), heads_of(out, j))

        plgpu.wait_smem_to_gmem(0)
        return

    part_outs, part_lses = (part.at[tile] for part in parts)
    part_outs[split] = acc
    part_lses[split] = tile_lse
    _share_global_writes(parts_stored)
    # Each block merges every `splits`-th row. All loads come before any store, so they overlap.
    merged = []
    for first in range(0, tiling.queries * tiling.heads, tiling.splits):
        row = first + split
        outs = [hopper.load_row(part_outs.at[s, row]) for s in range(tiling.splits)]
        lses = [part_lses[s, row] for s in range(tiling.splits)]
        merged.append((row, *hopper.absorb_parts((hopper.LOWEST, 0.0, 0.0), outs, lses)))

    def store(row: Array, peak: Array, total: Array, acc: Array) -> None:
        j, head = hopper.divide(row, tiling.heads)
        result = (acc * hopper.reciprocal(total)).astype(out.dtype)
        out[request, first_query + j, first_head + head] = result
        lse[(*tile, row)] = peak + jnp.log(total)

    for row, *state in merged:
        pl.when(row < live_queries * tiling.heads)(functools.partial(store, row, *state))


def _read_bounds(
    bounds: tuple[Ref, ...], request: Array, first_query: Array, max_pages: int, tiling: _Tiling
) -> tuple[Array | None, Array, Array, Array]:
    """Each row's start and limit, and the span of keys that the tile's rows cover together."""
    limits_ref, *starts_ref = bounds
    capacity = max_pages * TILE

    def read(j: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        starts, limits, begin, end = state
        query = jnp.minimum(first_query + j, limits_ref.shape[1] - 1)
        limit = jnp.clip(limits_ref[request, query], 0, capacity)
        start = jnp.clip(starts_ref[0][request, query], 0, capacity) if starts_ref else 0
        return (
            hopper.fill_from(starts, j * tiling.heads, start),
            hopper.fill_from(limits, j * tiling.heads, limit),
            jnp.where(start < limit, jnp.minimum(begin, start), begin),
            jnp.where(start < limit, jnp.maximum(end, limit), end),
        )

    zeros = hopper.full_rows(0, jnp.int32)
    state = (zeros, zeros, jnp.int32(capacity), jnp.int32(0))
    starts, limits, begin, end = lax.fori_loop(0, tiling.queries, read, state, unroll=True)
    return starts if starts_ref else None, limits, begin, end


def _share_global_writes(barrier: Ref) -> None:
    """Returns when every block of the cluster can read what the others wrote to global memory."""
    hopper.fence("release.cluster")  # Pallas's cluster barrier orders memory only within a block.
    hopper.sync_warps()
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
    hopper.fence("acquire.cluster")
