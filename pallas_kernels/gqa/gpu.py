"""Paged GQA on Hopper.

A block is one warpgroup. It takes a tile of rows, which are the query heads of one KV head for a
run of queries, and streams pages through a ring of buffers. Several blocks share a multiprocessor,
so one's softmax hides behind another's matmuls. When there are too few tiles to fill the card,
several blocks *split* a tile's pages. If they can form a cluster they merge their results
themselves, and a call is one launch. If not, a second kernel merges them.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.backends import Shaped
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.varying import varying_like

_STAGES = 3
_MOST_SPLITS = 16  # The largest cluster.
# A cluster must sit within one of the card's seven or eight groups of multiprocessors, so large
# clusters load it unevenly once they have more blocks than this between them.
_MOST_CLUSTERED_BLOCKS = 7 * 16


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
    clustered: bool

    @property
    def rows(self) -> int:
        return self.queries * self.heads


def _choose_tiling(q: Shaped, k_pool: Shaped, max_pages: int) -> _Tiling:
    batch, queries, heads, width = q.shape
    group = heads * width // k_pool.shape[2]
    tile_heads = max(n for n in range(1, TILE + 1) if group % n == 0)
    tile_queries = pl.cdiv(queries, pl.cdiv(queries, TILE // tile_heads))
    tiles = batch * (heads // tile_heads) * pl.cdiv(queries, tile_queries)
    most = min(2 * hopper.multiprocessors() // tiles, max_pages // 2, _MOST_SPLITS)
    splits = 2 ** int(math.log2(max(most, 1)))
    clustered = splits > 1 and (splits <= 4 or tiles * splits <= _MOST_CLUSTERED_BLOCKS)
    return _Tiling(tile_heads, tile_queries, splits, clustered)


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
        split_grid = (*grid, tiling.splits)
        out_type += [
            jax.ShapeDtypeStruct((*split_grid, tiling.rows, width), q.dtype),
            _float32(*split_grid, TILE),
        ]
    cluster = tiling.splits if tiling.clustered else 1
    tiles = math.prod(grid)
    scratch: dict[str, Any] = {
        "rows": plgpu.SMEM((TILE, width), q.dtype),
        "keys": hopper.operand((_STAGES, TILE, width), q.dtype),
        "values": hopper.operand((_STAGES, TILE, width), q.dtype),
        "rows_loaded": plgpu.Barrier(num_arrivals=tiling.queries),
        "page_loaded": plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
        "parts_stored": (
            plgpu.ClusterBarrier(collective_axes=("split",)) if tiling.clustered else None
        ),
    }
    kernel = plgpu.kernel(
        functools.partial(_kernel, tiling=tiling, scale=scale),
        out_type=out_type,
        scratch_types=scratch,
        # One axis, because only a CUDA grid's first may pass 65,535.
        grid=(tiles * tiling.splits // cluster,),
        grid_names=("cluster",),
        cluster=(cluster,),
        cluster_names=("split",),
        compiler_params=hopper.compiler_params(),
        kernel_name="paged_gqa",
    )
    bounds = (key_limits,) if key_starts is None else (key_limits, key_starts)
    out, lse, *parts = kernel(q, k_pool, v_pool, page_table, bounds)
    if parts and not tiling.clustered:

        def merge(part_outs: Ref, part_lses: Ref, out: Ref, lse: Ref) -> None:
            tile, split = _locate(lax.axis_index("block"), lse, tiling)
            _merge(part_outs, part_lses, out, lse, tile, split, tiling)

        out, lse = plgpu.kernel(
            merge,
            out_type=out_type[:2],
            grid=(tiles * tiling.splits,),
            grid_names=("block",),
            compiler_params=hopper.compiler_params(auto_barriers=False),
            kernel_name="paged_gqa_merge",
        )(*parts)
    # XLA drops this when the caller has no use for the lse.
    lse = lse[..., : tiling.rows].reshape(*grid[:2], -1, tiling.heads)
    lse = lse[:, :, :queries].swapaxes(1, 2).reshape(batch, queries, heads)
    return varying_like((out, lse), q, k_pool, v_pool, page_table, *bounds)


def _float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _locate(block: Array, lse: Ref, tiling: _Tiling) -> tuple[tuple[Array, Array, Array], Array]:
    """A block's request, head tile and query tile, and which of that tile's splits it is."""
    _, head_tiles, query_tiles, _ = lse.shape
    # Tiles that read the same pages are neighbours, so all but one find them in the L2 cache.
    rest, split = hopper.divide(block, tiling.splits)
    rest, query_tile = hopper.divide(rest, query_tiles)
    request, head_tile = hopper.divide(rest, head_tiles)
    return (request, head_tile, query_tile), split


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
    block = lax.axis_index("cluster") * lax.axis_size("split") + lax.axis_index("split")
    tile, split = _locate(block, lse, tiling)
    request, head_tile, query_tile = tile
    first_query, first_head = query_tile * tiling.queries, head_tile * tiling.heads
    kv_head = lax.div(first_head, heads * width // k_pool.shape[2])

    def heads_of(array: Ref, j: Array) -> Ref:
        query = jnp.minimum(first_query + j, queries - 1)
        return array.at[request, query, pl.ds(first_head, tiling.heads)]

    def rows_of(j: Array) -> Ref:
        return rows.at[pl.ds(j * tiling.heads, tiling.heads)]

    starts, limits, begin, end = _read_bounds(bounds, request, first_query, table.shape[1], tiling)

    @pl.loop(0, tiling.queries)
    def _load(j: Array) -> None:
        plgpu.copy_gmem_to_smem(heads_of(q, j), rows_of(j), rows_loaded)

    # A tile's splits take its pages in turn.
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
    hopper.store_unoptimized(rows, (acc * hopper.across(reciprocal, width)).astype(out.dtype))
    plgpu.commit_smem()
    if tiling.splits == 1:

        @pl.loop(0, jnp.minimum(queries - first_query, tiling.queries))
        def _store(j: Array) -> None:
            plgpu.copy_smem_to_gmem(rows_of(j), heads_of(out, j))

        lse[tile] = tile_lse
    else:
        part_out, part_lse = (part.at[(*tile, split)] for part in parts)
        plgpu.copy_smem_to_gmem(rows.at[: tiling.rows], part_out)
        part_lse[...] = tile_lse
    plgpu.wait_smem_to_gmem(0)
    if tiling.clustered:
        _share_global_writes(parts_stored)
        _merge(parts[0], parts[1], out, lse, tile, split, tiling)


def _merge(
    part_outs: Ref,
    part_lses: Ref,
    out: Ref,
    lse: Ref,
    tile: tuple[Array, Array, Array],
    split: Array,
    tiling: _Tiling,
) -> None:
    """Merges every `splits`-th row of a tile. All loads come before any store, so they overlap."""
    request, head_tile, query_tile = tile
    rows = [split + first for first in range(0, tiling.rows, tiling.splits)]
    parts = part_outs.at[tile], part_lses.at[tile]
    merged = [_merge_row(*parts, jnp.minimum(row, tiling.rows - 1)) for row in rows]

    def store(row: Array, row_out: Array, row_lse: Array) -> None:
        j, h = hopper.divide(row, tiling.heads)
        query, head = query_tile * tiling.queries + j, head_tile * tiling.heads + h

        @pl.when((row < tiling.rows) & (query < out.shape[1]))
        def _() -> None:
            out[request, query, head] = row_out.astype(out.dtype)
            lse[(*tile, row)] = row_lse

    for row, result in zip(rows, merged, strict=True):
        store(row, *result)


def _merge_row(outs: Ref, lses: Ref, row: Array) -> tuple[Float[Array, " width"], Float[Array, ""]]:
    splits, _, width = outs.shape
    # A row is too short to divide between warps, so each reads all of it.
    tiling = plgpu.Tiling(((width,), (width // 32,)))
    layout = plgpu.Layout.TILED(tiling, (plgpu.Replicated(4),), (-2,), -1)
    parts = [plgpu.load(outs.at[n, row], layout=layout, optimized=False) for n in range(splits)]
    empty = hopper.Merge(*map(jnp.float32, (hopper.LOWEST, 0, 0)))
    return empty.absorb(parts, [lses[n, row] for n in range(splits)], jnp.asarray).finish(
        jnp.asarray
    )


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
