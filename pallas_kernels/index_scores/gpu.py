"""Paged index scores on Hopper.

A block streams a run of one request's pages past a few of its queries. Keys are the rows of the
matmul and all those queries' heads its columns, so the sum over heads hardly leaves a thread.
Blocks are small, and several on a multiprocessor hide each other's waits.
"""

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
from pallas_kernels.varying import varying_like

_WIDTH = 128
_MAX_COLUMNS = 192  # With their weights, these fill a thread's registers.
_STAGES = 3
_BLOCKS_PER_CORE = 2
_MAX_RUN = 40  # Pages. Shorter runs even out ragged batches; longer ones reload queries less.


def unsupported(q: Shaped, pool: Shaped) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    heads, width = q.shape[2:]
    if width != _WIDTH or heads % 8 or heads > _MAX_COLUMNS:
        return f"needs heads {_WIDTH} wide, in eights up to {_MAX_COLUMNS}, not {heads} of {width}"
    return hopper.unsupported(q, pool)


@jax.jit
def paged_index_scores(
    q: Float[Array, "batch queries heads width"],
    weights: Float[Array, "batch queries heads"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
) -> Float[Array, "batch queries max_pages*page_size"]:
    """See `pallas_kernels.paged_index_scores`."""
    (batch, queries, heads, _), max_pages = q.shape, page_table.shape[1]
    size = max(n for n in range(1, _MAX_COLUMNS // heads + 1) if queries % n == 0)
    groups, columns = queries // size, size * heads
    resident = _BLOCKS_PER_CORE * hopper.multiprocessors()
    waves = pl.cdiv(batch * groups * max_pages, resident * _MAX_RUN)
    runs = min(max(waves * resident // (batch * groups), 1), max_pages)

    out = plgpu.kernel(
        functools.partial(_kernel, size=size, runs=runs),
        out_type=jax.ShapeDtypeStruct((batch, queries, max_pages * TILE), jnp.float32),
        scratch_types={
            "q_tile": hopper.operand((columns, _WIDTH), q.dtype),
            "keys": hopper.operand((_STAGES, TILE, _WIDTH), pool.dtype),
            "q_loaded": plgpu.Barrier(),
            "keys_loaded": plgpu.Barrier(num_barriers=_STAGES),
        },
        grid=(batch * groups * runs,),
        grid_names=("block",),
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="paged_index_scores",
    )(
        q.reshape(batch, groups, columns, _WIDTH),
        weights.reshape(batch, groups, size, heads),
        *(pool, page_table, key_limits),
    )
    return varying_like(out, q, weights, pool, page_table, key_limits)


def _widened(page: Ref, dtype: jnp.dtype) -> Ref | Array:
    """FP8 keys reach the tensor cores through registers."""
    if page.dtype == dtype:
        return page
    narrow = plgpu.load(page, layout=plgpu.Layout.WGMMA_UPCAST_2X)
    plgpu.commit_smem()  # The copy engine will overwrite what was just read.
    return hopper.widen(plgpu.layout_cast(narrow, hopper.MATRIX), dtype)


def _kernel(
    *refs: Ref, q_tile: Ref, keys: Ref, q_loaded: Ref, keys_loaded: Ref, size: int, runs: int
) -> None:
    q, weights, pool, table, key_limits, out = refs
    groups, heads, max_pages = q.shape[1], weights.shape[3], table.shape[1]
    # Neighbouring blocks take the same pages for different queries, and so share the L2 cache.
    rest, group = hopper.divide(lax.axis_index("block"), groups)
    request, run = hopper.divide(rest, runs)
    queries = [group * size + j for j in range(size)]
    limits = [key_limits[request, query] for query in queries]
    end = jnp.clip(functools.reduce(jnp.maximum, limits), 0, max_pages * TILE)

    # A run is every `runs`-th page, so that a request's blocks share its real length evenly.
    def turns(pages: Array | int) -> Array:
        return lax.div(pages + runs - 1 - run, runs)

    def page_at(turn: Array | int) -> Array:
        return hopper.page_id(table, request, run + turn * runs, pool.shape[0])

    def fetch(turn: Array | int, page: Array) -> None:
        stage = lax.rem(turn, _STAGES)
        copy = functools.partial(plgpu.copy_gmem_to_smem, pool.at[page], keys.at[stage])
        pl.when(turn < count)(lambda: copy(keys_loaded.at[stage]))

    def store(query: Array, turn: Array, scores: Array) -> None:
        out[request, query, hopper.chunk(run + turn * runs, TILE)] = scores

    count = turns(lax.div(end + TILE - 1, TILE))
    first_pages = [page_at(turn) for turn in range(_STAGES)]

    @pl.when(count > 0)
    def _() -> None:
        plgpu.copy_gmem_to_smem(q.at[request, group], q_tile, q_loaded)
        for turn, page in enumerate(first_pages):
            fetch(turn, page)
        head_weights = [
            plgpu.load(
                weights.at[request, group, j], layout=hopper.MATRIX.reduce(0), optimized=False
            )
            for j in range(size)
        ]
        plgpu.barrier_wait(q_loaded)

        @pl.loop(0, count)
        def _(turn: Array) -> None:
            stage, later_page = lax.rem(turn, _STAGES), page_at(turn + _STAGES)
            plgpu.barrier_wait(keys_loaded.at[stage])
            zeros = hopper.zero_tile(size * heads)
            page = _widened(keys.at[stage], q.dtype)
            products = hopper.matmul_add(zeros, page, q_tile.transpose((1, 0)))
            hopper.sync_warps()  # No warp is still reading what the next copy overwrites.
            fetch(turn + _STAGES, later_page)
            slots = plgpu.broadcasted_iota(jnp.int32, (TILE,), 0, layout=hopper.ROWS)
            positions = (run + turn * runs) * TILE + slots
            for j, (query, limit) in enumerate(zip(queries, limits, strict=True)):
                weight = lax.broadcast_in_dim(head_weights[j], (TILE, heads), [1])
                active = jnp.maximum(products[:, j * heads : (j + 1) * heads], 0)
                scores = (plgpu.layout_cast(weight, hopper.MATRIX) * active).sum(axis=1)
                store(query, turn, jnp.where(positions < limit, scores, -jnp.inf))

    @pl.loop(count, turns(max_pages))
    def _(turn: Array) -> None:
        for query in queries:
            store(query, turn, hopper.full_rows(-jnp.inf))
