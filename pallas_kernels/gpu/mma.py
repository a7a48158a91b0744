"""Dense paged attention on `mma`, the tensor-core instruction that every card since Ampere has.

MLA is the case of one KV head whose pool holds keys and values both. A block is four warps with a
tile of one KV head's rows. While it works on one step of keys in shared memory, the next is on its
way to registers, where an FP8 cache is widened. So a block needs no instruction newer than Ampere's
and no more shared memory than the smallest card has, and all cards run the same kernel.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper
from pallas_kernels.backends import Shaped, compute_capability
from pallas_kernels.gpu.parts import Parts
from pallas_kernels.gpu.splits import Split, divide_keys, spans
from pallas_kernels.hopper import COPY, TILE, Ref
from pallas_kernels.varying import varying_like

_SHARED_BYTES = 99 * 1024  # What a block may have on an L4 or an RTX card.
_REDUCTION_BYTES = 2048
# Of a thread's 255 registers: those for the keys on their way, and for them and the output.
_KEY_REGISTERS, _KEY_AND_OUTPUT_REGISTERS = 72, 200
_CHUNK = 64  # The columns that are multiplied at a time.


def unsupported(q: Shaped, pool: Shaped, *, pools: int, value_width: int) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    width = q.shape[3]
    if pool.dtype == hopper.FP8 and compute_capability() < (8, 9):
        return "needs compute capability 8.9 or more for an FP8 cache"
    if width % _CHUNK or value_width % _CHUNK or value_width > 512 or pools * width > 1024:
        return f"needs heads a multiple of {_CHUNK} wide, and values up to 512, not {width}"
    return hopper.unsupported(q, pool)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    rows: int
    keys: int

    @classmethod
    def of(cls, rows: int, width: int, value_width: int, pools: int, itemsize: int) -> "_Tiling":
        """As many rows as are wanted and fit, and then as many keys."""

        def fits(rows: int, keys: int) -> bool:
            arriving = keys * pools * width * itemsize // 512
            shared = 2 * (keys * pools * width + rows * (width + keys)) + _REDUCTION_BYTES
            return (
                (keys == 32 or arriving <= _KEY_REGISTERS)
                and arriving + rows * value_width // 128 <= _KEY_AND_OUTPUT_REGISTERS
                and rows * value_width // 128 <= 128
                and shared <= _SHARED_BYTES
            )

        tile = next(n for n in (64, 32, 16) if n == 16 or (n < 2 * rows and fits(n, 32)))
        return cls(tile, 64 if fits(tile, 64) else 32)

    def layout(self, operand: plgpu.Layout) -> Any:
        """A warp takes 16 rows. Those that share them divide the columns."""
        return operand(jnp.bfloat16, m_warps=self.rows // 16)


class _Shared(NamedTuple):
    """A block's shared memory."""

    q: Ref
    buffers: Sequence[Ref]  # One for each pool.
    weights: Ref


def attend(
    name: str,
    q: Float[Array, "batch queries heads width"],
    pools: Sequence[Float[Array, "pages page_size kv_heads*width"]],
    page_table: Int[Array, "batch max_pages"],
    key_limits: Int[Array, "batch queries"],
    key_starts: Int[Array, "batch queries"] | None,
    *,
    scale: float,
    value_width: int,
) -> tuple[Float[Array, "batch queries heads value_width"], Float[Array, "batch queries heads"]]:
    """Keys come from the first pool and values from the last."""
    batch, queries, heads, width = q.shape
    kv_heads, max_pages = pools[0].shape[2] // width, page_table.shape[1]
    group = heads // kv_heads
    rows = queries * group
    tiling = _Tiling.of(rows, width, value_width, len(pools), pools[0].dtype.itemsize)
    lanes, padding = kv_heads * pl.cdiv(rows, tiling.rows), (0, -rows % tiling.rows)

    def by_tile(bound: Array) -> Int[Array, "batch tiles rows"]:
        bound = jnp.clip(bound, 0, max_pages * TILE).repeat(group, axis=1)
        return jnp.pad(bound, ((0, 0), padding)).reshape(batch, -1, tiling.rows)

    def by_query(x: Array) -> Array:
        x = x.reshape(batch, kv_heads, -1, *x.shape[3:])[:, :, :rows]
        x = x.reshape(batch, kv_heads, queries, group, *x.shape[3:])
        return x.swapaxes(1, 2).reshape(batch, queries, heads, *x.shape[4:])

    tiles = q.reshape(batch, queries, kv_heads, group, width).swapaxes(1, 2)
    tiles = jnp.pad(tiles.reshape(batch, kv_heads, rows, width), ((0, 0), (0, 0), padding, (0, 0)))
    starts, limits = None if key_starts is None else by_tile(key_starts), by_tile(key_limits)
    bounds = starts, limits, *spans(starts, limits, max_pages * TILE)
    blocks = 2 * hopper.multiprocessors()  # As many as have registers at a time.
    division = divide_keys(key_starts, key_limits, max_pages=max_pages, lanes=lanes, blocks=blocks)
    parts = Parts.of(division, batch, tiling.rows, value_width)
    shared = _Shared(
        q=hopper.operand((tiling.rows, width), q.dtype),
        buffers=[hopper.operand((tiling.keys, width), q.dtype) for _ in pools],
        weights=hopper.operand((tiling.rows, tiling.keys), q.dtype),
    )
    out, lse, *stored = plgpu.kernel(
        functools.partial(_kernel, tiling=tiling, scale=scale),
        out_type=[
            jax.ShapeDtypeStruct((batch, lanes, tiling.rows, value_width), q.dtype),
            jax.ShapeDtypeStruct((batch, lanes, tiling.rows), jnp.float32),
            *parts.types(q.dtype, tiling.rows),
        ],
        scratch_types={"shared": shared},
        grid=(division.blocks,),
        grid_names=("block",),
        compiler_params=hopper.compiler_params(
            auto_barriers=False, reduction_bytes=_REDUCTION_BYTES
        ),
        kernel_name=f"{name}_mma",
    )(tiles.reshape(batch, lanes, tiling.rows, width), pools, page_table, bounds, division)
    if stored:
        out, lse = parts.merge_all(name, stored, (out, lse), lambda *at: (at, True), division)
    results = by_query(out), by_query(lse)
    return varying_like(results, q, *pools, page_table, key_limits, key_starts)


def _kernel(*refs: Ref, shared: _Shared, tiling: _Tiling, scale: float) -> None:
    inputs, division, results, stored = refs[:4], refs[4], refs[5:7], refs[7:]
    split, lane = division.locate(lax.axis_index("block"))

    @pl.when(split.request >= 0)
    def _() -> None:
        chunks, lse = _attend(inputs, shared, split, lane, tiling, scale, results[0].shape[3])

        def store(target: Sequence[Ref], index: Array) -> None:
            outs, lses = target
            for n, chunk in enumerate(chunks):
                hopper.store_unoptimized(outs.at[index, lane, :, hopper.chunk(n, _CHUNK)], chunk)
            hopper.store_unoptimized(lses.at[index, lane], lse)

        pl.when(split.total == 1)(lambda: store(results, split.request))
        pl.when(split.total > 1)(lambda: store(stored, split.slot))


def _attend(
    inputs: Sequence[Ref],
    shared: _Shared,
    split: Split,
    lane: Array,
    tiling: _Tiling,
    scale: float,
    value_width: int,
) -> tuple[list[Float[Array, "rows chunk"]], Float[Array, " rows"]]:
    """A split's output, in chunks of columns, and its lse."""
    q, pools, table, (start_rows, limit_rows, begins, ends) = inputs
    request, rows, keys, width = split.request, tiling.rows, tiling.keys, q.shape[3]
    kv_head, tile = hopper.divide(lane, begins.shape[1])
    lhs, rhs, matrix = map(
        tiling.layout, (plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC)
    )
    each_row = matrix.reduce(1)
    read_rows = functools.partial(plgpu.load, layout=each_row, optimized=False)
    starts = None if start_rows is None else read_rows(start_rows.at[request, tile])
    limits = read_rows(limit_rows.at[request, tile])
    begin, end = begins[request, tile], ends[request, tile]
    # A tile's splits take its steps in turn.
    first = lax.div(begin, keys) + split.nth
    remaining = jnp.maximum(lax.div(end + keys - 1, keys) - first, 0)
    steps = lax.div(remaining + split.total - 1, split.total)

    def position_of(step: Array | int) -> Array:
        """The last step stands in for any later, whose page may be another request's."""
        return (first + jnp.clip(step, 0, jnp.maximum(steps - 1, 0)) * split.total) * keys

    def page_of(step: Array | int) -> Array:
        return hopper.page_id(table, request, lax.div(position_of(step), TILE), pools[0].shape[0])

    def fetch(step: Array | int, page: Array) -> list[Array]:
        slots = hopper.chunk(lax.div(lax.rem(position_of(step), TILE), keys), keys)
        at = page, slots, hopper.chunk(kv_head, width)
        return [plgpu.load(pool.at[at], layout=COPY, optimized=False) for pool in pools]

    def deposit(step: Array | int, fetched: Sequence[Array]) -> None:
        position, values = position_of(step), shared.buffers[-1]
        for buffer, x in zip(shared.buffers, fetched, strict=True):
            buffer[...] = hopper.widen(x, buffer.dtype)

        # A weight of zero does not cancel the NaN that an unwritten slot may hold.
        @pl.when((position < begin) | (end < position + keys))
        def _() -> None:
            key = plgpu.broadcasted_iota(jnp.int32, (keys, _CHUNK), 0, layout=COPY) + position

            @pl.loop(0, value_width // _CHUNK)
            def _(n: Array) -> None:
                chunk = values.at[:, hopper.chunk(n, _CHUNK)]
                x = plgpu.load(chunk, layout=COPY)
                chunk[...] = jnp.where((begin <= key) & (key < end), x, 0)

    def full(columns: int, value: float = 0) -> Array:
        return plgpu.layout_cast(jnp.full((rows, columns), value, jnp.float32), matrix)

    def across(x: Array, columns: int) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (rows, columns), [0]), matrix)

    def score(step: Array) -> Float[Array, "rows keys"]:
        sums = [full(keys)] * 2  # Two, so that an instruction need not wait for the last.
        for n in range(width // _CHUNK):
            columns = hopper.chunk(n, _CHUNK)
            a = plgpu.load(shared.q.at[:, columns], layout=lhs)
            b = plgpu.load(shared.buffers[0].at[:, columns].transpose((1, 0)), layout=rhs)
            sums[n % 2] = plgpu.mma(sums[n % 2], a, b)
        scores = sums[0] + sums[1]
        key = plgpu.broadcasted_iota(jnp.int32, (rows, keys), 1, layout=matrix) + position_of(step)
        seen = key < across(limits, keys)
        if starts is not None:
            seen &= across(starts, keys) <= key
        return jnp.where(seen, scores * (scale * math.log2(math.e)), -jnp.inf)

    def absorb(step: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        page, old_peak, totals, chunks = state
        fetched, page = fetch(step + 1, page), page_of(step + 2)
        hopper.sync_warps()  # Here, it also keeps the compiler from putting off the loads.
        scores = score(step)
        peak = jnp.maximum(old_peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - across(peak, keys)), jnp.exp2(old_peak - peak)
        totals = totals * across(decay, keys) + weights
        hopper.store_unoptimized(shared.weights, weights.astype(q.dtype))
        hopper.sync_warps()
        a = plgpu.load(shared.weights, layout=lhs)
        chunks = [
            plgpu.mma(
                chunk * across(decay, _CHUNK),
                a,
                plgpu.load(shared.buffers[-1].at[:, hopper.chunk(n, _CHUNK)], layout=rhs),
            )
            for n, chunk in enumerate(chunks)
        ]
        hopper.sync_warps()
        deposit(step + 1, fetched)
        return page, peak, totals, chunks

    pages = page_of(0), page_of(1)

    @pl.when(steps > 0)
    def _() -> None:
        own = plgpu.load(q.at[request, lane], layout=COPY, optimized=False)
        fetched = fetch(0, pages[0])
        shared.q[...] = own
        deposit(0, fetched)

    lowest = plgpu.layout_cast(jnp.full(rows, hopper.LOWEST, jnp.float32), each_row)
    empty = pages[1], lowest, full(keys), [full(_CHUNK)] * (value_width // _CHUNK)
    _, peak, totals, chunks = lax.fori_loop(0, steps, absorb, empty)
    reciprocal, lse = hopper.Softmax(peak, totals).finish()
    return [(chunk * across(reciprocal, _CHUNK)).astype(q.dtype) for chunk in chunks], lse
