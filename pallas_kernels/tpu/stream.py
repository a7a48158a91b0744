"""Streams keys from pools that stay in HBM through two buffers: one fills while the other is used.

The work is a list of items, each a span of one request's keys. A core takes its items in turn, and
an item's last block overlaps the copy of the next item's first.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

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


def unsupported(q: Shaped, pool: Shaped) -> str | None:
    """The objections that every paged kernel has."""
    if pool.shape[1] not in PAGE_SIZES:
        return f"needs a page size among {PAGE_SIZES}, not {pool.shape[1]}"
    return chip.unsupported(q, pool)


def first_slots(page_table: Int[Array, "..."], pool: Array) -> Int[Array, "..."]:
    """Where each page begins. An id outside the pool names some page inside it."""
    return jnp.clip(page_table, 0, len(pool) - 1) * pool.shape[1]


@dataclasses.dataclass(frozen=True)
class Stream:
    """One item's keys `[begin, end)`, from inside the kernel. `following` is the next item's."""

    begin: Array
    end: Array
    table: Ref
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
            source = pl.ds(pl.multiple_of(self.table[0, entry + i], self.run), self.run)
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


def stream_call(
    name: str,
    kernel: Callable[..., None],
    *,
    pools: Sequence[Array],
    table: Int[Array, "requests entries"],
    run: int,
    block: int,
    begins: Int[Array, "requests *items"],
    ends: Int[Array, "requests *items"],
    inputs: Sequence[tuple[Array, pl.BlockSpec]],
    outputs: Sequence[tuple[jax.ShapeDtypeStruct, pl.BlockSpec]],
    scratch: Sequence[Any] = (),
) -> list[Array]:
    """Calls `kernel(stream, *inputs, *outputs, *scratch)` for each item.

    Args:
        table: The slot, counted through the pool, at which each `run` keys of a request begin.
        run: The keys that one copy moves.
        block: The keys that a buffer holds, a multiple of `run`.
        begins: Where each item's keys begin. The index maps receive an index into this array.
        ends: Where they end, within the table.
    """
    items, shape, count = begins.size, begins.shape, len(pools)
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

    def body(begins: Ref, ends: Ref, table: Ref, next_table: Ref, *refs: Ref) -> None:
        *own, buffers, semaphores, side = refs[count:]
        stream = functools.partial(
            Stream, pools=refs[:count], buffers=buffers, semaphores=semaphores, side=side, run=run
        )
        now, then = (item(pl.program_id(0), pl.program_id(1), ahead) for ahead in (0, 1))
        following = stream(begins[then], ends[then], next_table)
        kernel(stream(begins[now], ends[now], table, following=following), *own)

    # Scalar memory is small, so it holds the table rows of two items and not the whole table.
    row = pl.BlockSpec((None, 1, table.shape[1]), lambda b, *_: (b, 0, 0), memory_space=pltpu.SMEM)
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return chip.launch(
        name,
        body,
        (cores, items // cores),
        [begins.ravel(), ends.ravel()],
        [
            *((table[:, None], on_grid(row, ahead)) for ahead in (0, 1)),
            *((pool.reshape(-1, pool.shape[2]), in_hbm) for pool in pools),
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
