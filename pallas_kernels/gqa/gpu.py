"""Paged GQA on Hopper.

A block is one warpgroup. It takes a tile of rows, which are the query heads of one KV head for a
run of queries, and streams pages through a ring of buffers. Several blocks share a multiprocessor,
so one's softmax hides behind another's matmuls. Several blocks may split a tile's pages (see
`gpu/splits.py`). If they can form a cluster they merge their parts themselves, and a call is one
launch. If not, a second kernel merges them.
"""

import dataclasses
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
from pallas_kernels.gpu.parts import Parts
from pallas_kernels.gpu.splits import Division, Even, Split, divide_keys
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.varying import varying_like

# A cluster must sit within one of the card's seven or eight groups of multiprocessors, so large
# clusters load it unevenly once they fill more multiprocessors than this between them.
_MOST_CLUSTERED = 7 * 8


def unsupported(q: Shaped, k_pool: Shaped) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    if q.shape[3] not in (64, 128, 256):
        return f"needs heads 64, 128 or 256 wide, not {q.shape[3]}"
    return hopper.unsupported(q, k_pool)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """A tile's row `j * heads + h` is head `h` of query `j`."""

    heads: int
    queries: int
    all_queries: int

    @classmethod
    def of(cls, queries: int, group: int) -> "_Tiling":
        heads = max(n for n in range(1, TILE + 1) if group % n == 0)
        return cls(heads, pl.cdiv(queries, pl.cdiv(queries, TILE // heads)), queries)

    @property
    def rows(self) -> int:
        return self.queries * self.heads

    @property
    def query_tiles(self) -> int:
        return pl.cdiv(self.all_queries, self.queries)

    def corner(self, lane: Array) -> tuple[Array, Array]:
        """A lane's first query and first head. Lanes that read the same keys are neighbours."""
        head_tile, query_tile = hopper.divide(lane, self.query_tiles)
        return query_tile * self.queries, head_tile * self.heads

    def place(self, request: Array, lane: Array, row: Array) -> tuple[tuple[Array, ...], Array]:
        (query, head), (j, h) = self.corner(lane), hopper.divide(row, self.heads)
        return (request, query + j, head + h), query + j < self.all_queries


class _Shared(NamedTuple):
    """A block's shared memory."""

    rows: Ref  # The queries arrive here, and the output leaves from here.
    wide_q: Ref  # For queries that do not fit in registers beside the output.
    keys: Ref
    values: Ref
    widened: Ref  # For one page's keys and values, if they are FP8.
    rows_loaded: Ref
    page_loaded: Ref
    parts_stored: Ref  # Only in a cluster.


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
    tiling = _Tiling.of(queries, group=heads * width // k_pool.shape[2])
    lanes, wide = heads // tiling.heads * tiling.query_tiles, width > 128
    stages, resident = (2, 1) if wide else (3, 2)
    fp8 = k_pool.dtype == hopper.FP8
    # One block a multiprocessor keeps the memory busy, unless its pages are small.
    wanted = hopper.multiprocessors() * (2 if width * k_pool.dtype.itemsize <= 128 else 1)
    division = divide_keys(
        key_starts,
        key_limits,
        max_pages=page_table.shape[1],
        lanes=lanes,
        blocks=wanted,
    )
    parts = Parts.of(division, batch, tiling.rows, width)
    cluster = _cluster_size(division, resident)
    pages = stages, TILE, width
    ring = hopper.narrow(pages) if fp8 else hopper.operand(pages, q.dtype)
    shared = _Shared(
        rows=plgpu.SMEM((TILE, width), q.dtype),
        wide_q=hopper.operand((TILE, width), q.dtype) if wide else None,
        keys=ring,
        values=ring,
        widened=hopper.operand((2, TILE, width), q.dtype) if fp8 else None,
        rows_loaded=plgpu.Barrier(num_arrivals=tiling.queries),
        page_loaded=plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        parts_stored=plgpu.ClusterBarrier(collective_axes=("split",)) if cluster > 1 else None,
    )
    bounds = (key_limits,) if key_starts is None else (key_limits, key_starts)
    out, lse, *stored = plgpu.kernel(
        functools.partial(_kernel, tiling=tiling, parts=parts, scale=scale),
        out_type=[
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct((batch, lanes, TILE), jnp.float32),
            *parts.types(q.dtype, TILE),
        ],
        scratch_types={"shared": shared},
        # One axis, because only a CUDA grid's first may pass 65,535.
        grid=(division.blocks // cluster,),
        grid_names=("cluster",),
        cluster=(cluster,),
        cluster_names=("split",),
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="paged_gqa",
    )(q, k_pool, v_pool, page_table, bounds, division)
    if stored and cluster == 1:
        out, lse = parts.merge_all(
            "paged_gqa", stored, (out, lse), tiling.place, division, launch_early=True
        )
    # XLA drops this when the caller has no use for the lse.
    lse = lse[..., : tiling.rows].reshape(batch, heads // tiling.heads, -1, tiling.heads)
    lse = lse[:, :, :queries].swapaxes(1, 2).reshape(batch, queries, heads)
    return varying_like((out, lse), q, k_pool, v_pool, page_table, *bounds)


def _cluster_size(division: Division, resident: int) -> int:
    """How many blocks merge their own parts, if a multiprocessor holds `resident` blocks."""
    if not isinstance(division, Even) or division.count > 8 * resident:
        return 1
    fits = division.count <= 2 * resident or division.blocks <= _MOST_CLUSTERED * resident
    return division.count if fits else 1


def _kernel(*refs: Ref, shared: _Shared, tiling: _Tiling, parts: Parts, scale: float) -> None:
    inputs, division, results, stored = refs[:5], refs[5], refs[6:8], refs[8:]
    block = lax.axis_index("cluster") * lax.axis_size("split") + lax.axis_index("split")
    split, lane = division.locate(block)
    if stored and shared.parts_stored is None:
        plgpu.griddepcontrol_launch_dependents()

    @pl.when(split.request >= 0)
    def _() -> None:
        tile_lse = _attend(inputs, shared, split, lane, tiling, scale)
        _store(results, stored, shared.rows, tile_lse, split, lane, tiling)

    if shared.parts_stored is not None:
        _share_global_writes(shared.parts_stored)
        rows = [split.nth + row for row in range(0, tiling.rows, split.total)]
        first = division.first_split(split.request)
        for columns in range(parts.width // parts.columns):
            parts.merge(stored, results, tiling.place, first, lane, rows, columns)


def _attend(
    inputs: tuple[Ref, ...],
    shared: _Shared,
    split: Split,
    lane: Array,
    tiling: _Tiling,
    scale: float,
) -> Float[Array, " tile"]:
    """Leaves a split's output in `shared.rows`, and returns its lse."""
    q, k_pool, v_pool, table, bounds = inputs
    _, queries, heads, width = q.shape
    request, stages = split.request, shared.keys.shape[0]
    first_query, first_head = tiling.corner(lane)
    kv_head = lax.div(first_head, heads * width // k_pool.shape[2])
    starts, limits, begin, end = _read_bounds(bounds, request, first_query, table.shape[1], tiling)

    @pl.loop(0, tiling.queries)
    def _load(j: Array) -> None:
        query = jnp.minimum(first_query + j, queries - 1)
        source = q.at[request, query, pl.ds(first_head, tiling.heads)]
        target = shared.rows.at[pl.ds(j * tiling.heads, tiling.heads)]
        plgpu.copy_gmem_to_smem(source, target, shared.rows_loaded)

    # A tile's splits take its pages in turn.
    first_page = lax.div(begin, TILE) + split.nth
    pages = jnp.maximum(lax.div(end + TILE - 1, TILE) - first_page, 0)
    steps = lax.div(pages + split.total - 1, split.total)

    def page_at(step: Array | int) -> Array:
        return hopper.page_id(table, request, first_page + step * split.total, k_pool.shape[0])

    def fetch(step: Array | int, stage: Array | int, page: Array) -> None:
        @pl.when(step < steps)
        def _() -> None:
            for pool, ring in ((k_pool, shared.keys), (v_pool, shared.values)):
                source = pool.at[page, :, hopper.chunk(kv_head, width)]
                plgpu.copy_gmem_to_smem(source, ring.at[stage], shared.page_loaded.at[stage])

    for step, page in enumerate([page_at(step) for step in range(stages)]):
        fetch(step, step, page)
    plgpu.barrier_wait(shared.rows_loaded)
    q_tile = plgpu.load(shared.rows, layout=hopper.MATRIX, optimized=False)
    if shared.wide_q is not None:
        shared.wide_q[...], q_tile = q_tile, shared.wide_q
        plgpu.commit_smem()

    def absorb(step: Array, state: tuple[hopper.Softmax, Array]) -> tuple[hopper.Softmax, Array]:
        softmax, acc = state
        stage = lax.rem(step, stages)
        keys, values = shared.keys.at[stage], shared.values.at[stage]
        position = (first_page + step * split.total) * TILE
        next_page = page_at(step + stages)
        plgpu.barrier_wait(shared.page_loaded.at[stage])
        if shared.widened is not None:
            for n, source in enumerate((keys, values)):
                hopper.widen_into(shared.widened.at[n], source)
            keys, values = shared.widened.at[0], shared.widened.at[1]
            plgpu.commit_smem()

        @pl.when((position < begin) | (end < position + TILE))
        def _() -> None:
            hopper.clear_slots(values, begin - position, end - position)
            plgpu.commit_smem()

        scores = hopper.matmul_add(hopper.zero_tile(TILE), q_tile, keys.transpose((1, 0)))
        scores = hopper.mask_scores(scores, position, starts, limits)
        weights, decay, softmax = softmax.absorb(scores, scale)
        acc *= hopper.across(decay, width)
        acc = hopper.matmul_add(acc, weights.astype(q.dtype), values)
        hopper.sync_warps()  # None is still reading what the next page replaces.
        fetch(step + stages, stage, next_page)
        return softmax, acc

    empty = hopper.Softmax.empty(), hopper.zero_tile(width)
    softmax, acc = lax.fori_loop(0, steps, absorb, empty)
    reciprocal, lse = softmax.finish()
    hopper.store_unoptimized(shared.rows, (acc * hopper.across(reciprocal, width)).astype(q.dtype))
    plgpu.commit_smem()
    return lse


def _store(
    results: tuple[Ref, ...],
    stored: tuple[Ref, ...],
    rows: Ref,
    lse: Float[Array, " tile"],
    split: Split,
    lane: Array,
    tiling: _Tiling,
) -> None:
    """Copies a tile out: as a result if it is whole, and else as a part."""
    first_query, first_head = tiling.corner(lane)

    @pl.when(split.total == 1)
    def _whole() -> None:
        @pl.loop(0, jnp.minimum(tiling.all_queries - first_query, tiling.queries))
        def _(j: Array) -> None:
            target = results[0].at[split.request, first_query + j, pl.ds(first_head, tiling.heads)]
            plgpu.copy_smem_to_gmem(rows.at[pl.ds(j * tiling.heads, tiling.heads)], target)

        results[1][split.request, lane] = lse

    @pl.when(split.total > 1)
    def _part() -> None:
        plgpu.copy_smem_to_gmem(rows.at[: tiling.rows], stored[0].at[split.slot, lane])
        stored[1][split.slot, lane] = lse

    plgpu.wait_smem_to_gmem(0)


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
