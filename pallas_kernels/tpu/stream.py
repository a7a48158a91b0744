"""Streams keys from pools that stay in HBM through two buffers: one fills while the other is used.

The work is a list of items, each a span of one request's keys. A core takes its items in turn, and
an item's last block overlaps the copy of the next item's first.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from pallas_kernels.backends import Shaped, target_device
from pallas_kernels.tpu import chip
from pallas_kernels.tpu.chip import Ref

PAGE_SIZES = (16, 32, 64, 128, 256)
_FP8_SUBLANES = 32


def unsupported(q: Shaped, pool: Shaped) -> str | None:
    """The objections that every paged kernel has."""
    if pool.shape[1] not in PAGE_SIZES:
        return f"needs a page size among {PAGE_SIZES}, not {pool.shape[1]}"
    if pool.dtype != jnp.float8_e4m3fn:
        return chip.unsupported(q, pool)
    if pool.shape[1] < _FP8_SUBLANES:
        return f"needs pages of at least {_FP8_SUBLANES} slots for an FP8 cache"
    return chip.unsupported(q, jax.ShapeDtypeStruct(pool.shape, q.dtype))


@dataclasses.dataclass(frozen=True)
class Stream:
    """One item's keys `[begin, end)`, from inside the kernel.

    Attributes:
        locate: The page and the offset in it of the item's n-th run of keys.
        side: Which half of the buffers the item's first block is copied to.
        run: The keys that one copy moves.
        following: The stream of this core's next item.
    """

    begin: Array
    end: Array
    locate: Callable[[Array], tuple[Array, Array | int]]
    pools: Sequence[Ref]
    buffers: Sequence[Ref]
    semaphores: Ref
    side: Ref
    run: int
    following: "Stream | None" = None

    @property
    def block(self) -> int:
        return self.buffers[0].shape[1]

    def for_each_block(self, use: Callable[..., None]) -> None:
        """Calls `use(position of the block's first key, *a buffer for each pool)`.

        Rows of a buffer that are outside the span may hold anything.
        """
        following, step = self.following, pl.program_id(1)
        assert following is not None
        # An empty item takes one turn too, in which it starts the next item's copies.
        blocks = jnp.maximum(lax.div(self.end - self._first(0) + self.block - 1, self.block), 1)
        has_following = step + 1 < pl.num_programs(1)

        @pl.when(step == 0)
        def _() -> None:
            self.side[0] = 0
            self._start(0, 0)

        def turn(index: Array, side: Array) -> Array:
            last = index + 1 == blocks
            pl.when(~last)(lambda: self._start(index + 1, 1 - side))
            pl.when(last & has_following)(lambda: following._start(0, 1 - side))

            @pl.when(self.begin < self.end)
            def _() -> None:
                self._wait(index, side)
                use(self._first(index), *(buffer.at[side] for buffer in self.buffers))

            return 1 - side

        self.side[0] = lax.fori_loop(0, blocks, turn, self.side[0])

    def _first(self, index: Array | int) -> Array:
        return self.begin - lax.rem(self.begin, self.run) + index * self.block

    def _runs(self, index: Array | int) -> Array:
        keys = jnp.minimum(self.end - self._first(index), self.block)
        return jnp.where(self.begin < self.end, lax.div(keys + self.run - 1, self.run), 0)

    def _start(self, index: Array | int, side: Array | int) -> None:
        entry = lax.div(self._first(index), self.run)

        @pl.loop(0, self._runs(index))
        def _(i: Array) -> None:
            page, offset = self.locate(entry + i)
            source = page, pl.ds(offset, self.run)
            target = pl.ds(pl.multiple_of(i * self.run, self.run), self.run)
            for pool, buffer in zip(self.pools, self.buffers, strict=True):
                pltpu.async_copy(pool.at[source], buffer.at[side, target], self.semaphores.at[side])

    def _wait(self, index: Array, side: Array) -> None:
        # A semaphore counts bytes, whichever copies brought them, so a full block is one wait.
        def wait(rows: int) -> None:
            for buffer in self.buffers:
                filled = buffer.at[side, pl.ds(0, rows)]
                pltpu.make_async_copy(filled, filled, self.semaphores.at[side]).wait()

        runs = self._runs(index)
        full = runs * self.run == self.block
        pl.when(full)(lambda: wait(self.block))
        pl.loop(0, jnp.where(full, 0, runs))(lambda _: wait(self.run))


class Gather(NamedTuple):
    """Makes an item's keys `run` slots from each of its positions, which are multiples of `run`."""

    positions: Int[Array, "requests *items entries"]
    run: int


def stream_call(
    name: str,
    kernel: Callable[..., None],
    *,
    pools: Sequence[Array],
    page_table: Int[Array, "requests max_pages"],
    block: int,
    begins: Int[Array, "requests *items"],
    ends: Int[Array, "requests *items"],
    inputs: Sequence[tuple[Array, pl.BlockSpec]],
    outputs: Sequence[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]],
    scratch: Sequence[Any] = (),
    gather: Gather | None = None,
) -> list[Array]:
    """Calls `kernel(stream, *inputs, *outputs, *scratch)` for each item.

    Args:
        block: The keys that a buffer holds: a whole number of pages, or of gathered runs.
        begins: Where each item's keys begin. The index maps receive an index into this array.
        ends: Where they end, within the table.
        gather: The keys to stream, if not the request's own in order.
    """
    items, shape = begins.size, begins.shape
    pages, page_size, _ = pools[0].shape
    run = gather.run if gather else page_size
    strides = pl.strides_from_shape(shape)
    cores = math.gcd(items, target_device().num_cores or 1)

    def item(core: Array, step: Array, ahead: int = 0) -> Array:
        return jnp.minimum((step + ahead) * cores + core, items - 1)

    def on_grid(spec: pl.BlockSpec, ahead: int = 0) -> pl.BlockSpec:
        def index_map(core: Array, step: Array, *_: Ref) -> Any:
            flat = item(core, step, ahead)
            index = (
                lax.rem(lax.div(flat, n), size) for n, size in zip(strides, shape, strict=True)
            )
            return spec.index_map(*index)  # type: ignore[misc]

        return spec.replace(index_map=index_map)

    def locate(rows: Sequence[Ref], entry: Array) -> tuple[Array, Array | int]:
        if not gather:
            return rows[0][0, entry], 0
        # A page's size is a power of two, and this runs for every key.
        position = rows[1][0, entry]
        index, offset = position >> (page_size.bit_length() - 1), position & (page_size - 1)
        return rows[0][0, index], pl.multiple_of(offset, run)

    def body(begins: Ref, ends: Ref, rows: Sequence[Sequence[Ref]], pools: Ref, *refs: Ref) -> None:
        *own, buffers, semaphores, side = refs

        def stream(ahead: int, following: Stream | None = None) -> Stream:
            index = item(pl.program_id(0), pl.program_id(1), ahead)
            span = begins[index], ends[index], functools.partial(locate, rows[ahead])
            return Stream(*span, pools, buffers, semaphores, side, run, following)

        kernel(stream(0, following=stream(1)), *own)

    # Scalar memory is small, so it holds the rows of two items and not the whole tables.
    def row_of(table: Array, ahead: int) -> pl.BlockSpec:
        axes = table.ndim - 2
        block_shape = (*[None] * axes, *table.shape[-2:])
        spec = pl.BlockSpec(block_shape, lambda *i: (*i[:axes], 0, 0), memory_space=pltpu.SMEM)
        return on_grid(spec, ahead)

    # An id outside the pool reads some page inside it.
    tables = [jnp.clip(page_table, 0, pages - 1), *([gather.positions] if gather else [])]
    tables = [table[..., None, :] for table in tables]
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return chip.launch(
        name,
        body,
        (cores, items // cores),
        [begins.ravel(), ends.ravel()],
        [
            ([tables] * 2, [[row_of(table, ahead) for table in tables] for ahead in (0, 1)]),
            (list(pools), [in_hbm] * len(pools)),
            *((array, on_grid(spec)) for array, spec in inputs),
        ],
        [(shape, on_grid(spec)) for shape, spec in outputs],
        [
            *scratch,
            [pltpu.VMEM((2, block, pool.shape[2]), pool.dtype) for pool in pools],
            pltpu.SemaphoreType.DMA((2,)),
            pltpu.SMEM((1,), jnp.int32),
        ],
    )
