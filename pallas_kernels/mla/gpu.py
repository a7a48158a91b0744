"""Paged MLA on Hopper: one block a multiprocessor, each working through its share of a plan.

`plan.py` divides the work, `gpu_block.py` or `gpu_block_fp8.py` does it, and `gpu_merge.py` joins
what the plan cut.
"""

import functools
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.backends import Shaped
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.mla import gpu_block, gpu_block_fp8, mma
from pallas_kernels.mla.gpu_block import LATENT, ROTARY, Segment
from pallas_kernels.mla.gpu_merge import merge_parts
from pallas_kernels.mla.plan import Plan, make_plan, page_count, part_slot
from pallas_kernels.varying import varying_like


def unsupported(
    q: Shaped, pool: Shaped, *, value_width: int, key_starts: Shaped | None
) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    if (q.shape[3], value_width) != (LATENT + ROTARY, LATENT):
        return f"needs keys 576 and values 512 wide, not {q.shape[3]} and {value_width}"
    if key_starts is not None:
        return "has no sliding window (key_starts)"
    return hopper.unsupported(q, pool)


@functools.partial(jax.jit, static_argnames=("scale", "value_width"))
def paged_mla(
    q: Float[Array, "batch queries heads width"],
    pool: Float[Array, "pages page_size width"],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    key_starts: None,
    *,
    scale: float,
    value_width: int,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """See `pallas_kernels.paged_mla`."""
    batch, queries, heads, _ = q.shape
    rows = queries * heads
    if pool.dtype == hopper.FP8 and rows <= 16:
        # With half the bytes to read, multiplying a tile that is mostly padding would be the limit.
        paging = page_table, key_limits, key_starts
        return mma.paged_mla(q, pool, *paging, scale=scale, value_width=value_width)
    # The copy engine moves rows in eights.
    q = jnp.pad(q.reshape(batch, rows, -1), ((0, 0), (0, -rows % 8), (0, 0)))
    tiles = pl.cdiv(rows, TILE)
    lanes, shares = _choose_grid(tiles)
    plan = plan_work(key_limits, heads, capacity=page_table.shape[1] * TILE)
    block: ModuleType = gpu_block_fp8 if pool.dtype == hopper.FP8 else gpu_block
    out, lse, part_outs, part_lses = plgpu.kernel(
        functools.partial(_kernel, block=block, heads=heads, scale=scale),
        out_type=[
            jax.ShapeDtypeStruct((batch, q.shape[1], value_width), q.dtype),
            jax.ShapeDtypeStruct((batch, tiles * TILE), jnp.float32),
            jax.ShapeDtypeStruct((2 * shares, min(q.shape[1], lanes * TILE), value_width), q.dtype),
            jax.ShapeDtypeStruct((2 * shares, lanes * TILE), jnp.float32),
        ],
        scratch_types=[block.allocate(q.dtype)],
        grid=(shares, lanes),
        grid_names=("share", "lane"),
        num_threads=3,
        thread_name="warpgroup",
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="paged_mla",
    )(q, pool, page_table, key_limits, plan)
    out, lse = merge_parts(out, lse, part_outs, part_lses, plan)
    shape = (batch, queries, heads)
    results = out[:, :rows].reshape(*shape, value_width), lse[:, :rows].reshape(shape)
    return varying_like(results, q, pool, page_table, key_limits)


def plan_work(key_limits: Int[Array, "batch queries"], heads: int, capacity: int) -> Plan:
    """The plan for a call whose page table has room for `capacity` keys a request."""
    tiles = pl.cdiv(key_limits.shape[1] * heads, TILE)
    lanes, shares = _choose_grid(tiles)
    key_ends = jnp.clip(key_limits.max(axis=1), 0, capacity)
    return make_plan(jnp.repeat(key_ends, tiles // lanes), TILE, shares)


def _choose_grid(tiles: int) -> tuple[int, int]:
    """How many of a request's tiles run side by side, as *lanes*, and how many shares that leaves.

    Lanes read the same pages at the same time, so only one of them goes past the L2 cache. Take as
    many as leave few multiprocessors idle.
    """
    cores = hopper.multiprocessors()
    lanes = max(n for n in range(1, cores + 1) if tiles % n == 0 and cores % n <= cores // 20)
    return lanes, cores // lanes


def _kernel(
    q: Ref,
    pool: Ref,
    table: Ref,
    limits: Ref,
    plan: Plan,
    out: Ref,
    lse: Ref,
    part_outs: Ref,
    part_lses: Ref,
    shared: gpu_block.Shared | gpu_block_fp8.Shared,
    *,
    block: ModuleType,
    heads: int,
    scale: float,
) -> None:
    share, lane, warpgroup = map(lax.axis_index, ("share", "lane", "warpgroup"))
    lanes, groups = part_lses.shape[1] // TILE, plan.begins.shape[0] // q.shape[0]
    first_item, stop_item, quota = plan.first_items[share], plan.stop_items[share], plan.quota[0]

    def for_each_segment(role: Callable[[Segment, Array, Array, Array], None]) -> None:
        """Calls `role(segment, row tile, whether it is a whole item, its slot if it is a part)`."""

        def visit(n: Array, turn: Array) -> Array:
            item = jnp.clip(first_item + n, 0, plan.begins.shape[0] - 1)
            begin, key_end = plan.begins[item], plan.key_ends[item]
            item_pages = page_count(key_end, TILE)
            first_page = jnp.maximum(share * quota - begin, 0)
            pages = jnp.minimum((share + 1) * quota - begin, item_pages) - first_page
            request, group = hopper.divide(item, groups)
            work = Segment(pool, table, request, first_page, pages, key_end, turn)
            slot = part_slot(share, lax.div(begin, quota))
            role(work, group * lanes + lane, pages == item_pages, slot)
            return turn + 1 + pages

        lax.fori_loop(0, stop_item - first_item, visit, jnp.int32(0))

    def score(work: Segment, tile: Array, whole: Array, slot: Array) -> None:
        rows = hopper.chunk(tile, TILE)
        bounds = _read_limits(limits, work, tile * TILE, heads)
        result = block.score(shared, work, q.at[work.request, rows], *bounds, scale)
        pl.when(whole)(lambda: lse.at[work.request, rows].set(result))
        pl.when(~whole)(lambda: part_lses.at[slot, hopper.chunk(lane, TILE)].set(result))

    def accumulate(work: Segment, tile: Array, whole: Array, slot: Array) -> None:
        result = block.accumulate(shared, work, warpgroup)
        columns = hopper.chunk(warpgroup, result.shape[1])
        as_whole = out.at[work.request, hopper.chunk(tile, TILE), columns]
        as_part = part_outs.at[slot, hopper.chunk(lane, TILE), columns]
        pl.when(whole)(lambda: plgpu.copy_smem_to_gmem(result, as_whole))
        pl.when(~whole)(lambda: plgpu.copy_smem_to_gmem(result, as_part))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_arrive(shared.accumulated)

    @pl.when(warpgroup == 2)
    def _() -> None:
        _trade_registers(block.SCORER_REGISTERS)
        for_each_segment(score)
        plgpu.barrier_wait(shared.accumulated)

    @pl.when(warpgroup < 2)
    def _() -> None:
        _trade_registers(block.ACCUMULATOR_REGISTERS)
        plgpu.barrier_arrive(shared.accumulated)
        for_each_segment(accumulate)
        plgpu.wait_smem_to_gmem(0)


def _trade_registers(count: int) -> None:
    """The three warpgroups start with 168 a thread each, and can only trade them."""
    plgpu.set_max_registers(count, action="increase" if count > 168 else "decrease")


def _read_limits(limits: Ref, work: Segment, first_row: Array, heads: int) -> tuple[Array, Array]:
    """The limit of each row of a tile, and the lowest of them."""
    queries = limits.shape[1]
    rows, lowest = hopper.full_rows(0, jnp.int32), work.key_end
    for j in range(min(queries, pl.cdiv(TILE - 1, heads) + 1)):
        query = jnp.minimum(lax.div(first_row, heads) + j, queries - 1)
        limit = jnp.clip(limits[work.request, query], 0, work.key_end)
        rows = hopper.fill_from(rows, query * heads - first_row, limit)
        lowest = jnp.minimum(lowest, limit)
    return rows, lowest
