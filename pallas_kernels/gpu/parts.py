"""Merges the parts that a request's splits leave.

A merge waits on memory and not on arithmetic, so a block loads many parts, of several rows if it
can, before it uses any.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import hopper
from pallas_kernels.gpu.splits import MOST_SPLITS, Division, Even, Split
from pallas_kernels.hopper import Ref

_LOADS = 16  # As many as a thread has in flight.

type Place = Callable[[Array, Array, Array], tuple[tuple[Array, ...], Array | bool]]
"""Maps a request, a lane and a row to their index in the output, and whether they have one."""


@dataclasses.dataclass(frozen=True)
class Parts:
    """The parts of a division's tiles, which are `rows` by `width`."""

    slots: int
    lanes: int
    rows: int
    width: int
    at_once: int  # How many parts of a row are loaded together.

    @classmethod
    def of(cls, division: Division, batch: int, rows: int, width: int) -> "Parts":
        if isinstance(division, Even):
            return cls(division.slots, division.lanes, rows, width, division.count)
        usual = division.slots // batch  # If that is less than 2, only the longest are split.
        at_once = 16 if usual < 2 else min(max(pl.next_power_of_2(usual), 4), MOST_SPLITS)
        # The last request's loads may pass its last slot.
        return cls(division.slots + at_once - 1, division.lanes, rows, width, at_once)

    def types(self, dtype: jnp.dtype, lse_rows: int) -> list[jax.ShapeDtypeStruct]:
        """The kernel's outputs for the parts and their lses, if there are any."""
        outs = jax.ShapeDtypeStruct((self.slots, self.lanes, self.rows, self.width), dtype)
        lses = jax.ShapeDtypeStruct((self.slots, self.lanes, lse_rows), jnp.float32)
        return [outs, lses] if self.slots else []

    @property
    def abreast(self) -> int:
        """How many parts one load brings, each to some threads of every warp."""
        return min(max(self.at_once // 2, 2), 8)

    @property
    def columns(self) -> int:
        """How many columns a block merges: up to 16 bytes a thread."""
        return math.gcd(self.width, 1024 // self.abreast)

    def merge(
        self,
        parts: Sequence[Ref],
        results: Sequence[Ref],
        place: Place,
        first: Split,
        lane: Array,
        rows: Sequence[Array],
        column_block: Array | int,
    ) -> None:
        """Inside a kernel: merges `rows` of a tile's parts into the output and the lse."""
        (outs, lses), (out, lse) = parts, results
        abreast, columns = self.abreast, hopper.chunk(column_block, self.columns)
        shape = abreast, self.columns
        tiling = plgpu.Tiling((shape, (self.columns // 4,), (math.prod(shape) // 128,)))
        layout = plgpu.Layout.TILED(tiling, (-3,), (-4, -2), -1)
        each_part = layout.reduce(1)

        def across(x: Array) -> Array:
            return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, [0]), layout)

        def absorb(turn: Array | int, state: hopper.Merge, row: Array) -> hopper.Merge:
            part_outs, part_lses = [], []
            for offset in range(0, self.at_once, abreast):
                index = turn * self.at_once + offset
                at = pl.ds(first.slot + index, abreast), lane, jnp.minimum(row, self.rows - 1)
                part = plgpu.load(outs.at[(*at, columns)], layout=layout, optimized=False)
                part_lse = plgpu.load(lses.at[at], layout=each_part, optimized=False)
                if not isinstance(first.total, int):
                    nth = plgpu.broadcasted_iota(jnp.int32, shape[:1], 0, layout=each_part) + index
                    part = jnp.where(across(nth) < first.total, part, 0)
                    part_lse = jnp.where(nth < first.total, part_lse, -jnp.inf)
                part_outs.append(part)
                part_lses.append(part_lse)
            return state.absorb(part_outs, part_lses, across)

        def absorb_rows(turn: Array | int, states: list[hopper.Merge]) -> list[hopper.Merge]:
            return [absorb(turn, state, row) for state, row in zip(states, rows, strict=True)]

        def store(state: hopper.Merge, row: Array) -> None:
            peak = state.peak.max()
            weight = jnp.exp(state.peak - peak)
            total = (state.total * weight).sum()
            weighted = (state.weighted * across(weight)).sum(axis=0)
            row_out, row_lse = hopper.Merge(peak, total, weighted).finish(jnp.asarray)
            index, exists = place(first.request, lane, row)

            @pl.when((row < self.rows) & exists)
            def _() -> None:
                hopper.store_unoptimized(out.at[(*index, columns)], row_out.astype(out.dtype))
                pl.when(column_block == 0)(lambda: lse.at[first.request, lane, row].set(row_lse))

        peak, total = (
            plgpu.layout_cast(jnp.full(abreast, x, jnp.float32), each_part)
            for x in (hopper.LOWEST, 0.0)
        )
        states = [hopper.Merge(peak, total, across(total))] * len(rows)
        if isinstance(first.total, int):
            states = absorb_rows(0, states)
        else:
            turns = lax.div(first.total + self.at_once - 1, self.at_once)
            states = lax.fori_loop(0, turns, absorb_rows, states)
        for state, row in zip(states, rows, strict=True):
            store(state, row)

    def merge_all(
        self,
        name: str,
        parts: Sequence[Array],
        results: tuple[Float[Array, "batch ... width"], Float[Array, "batch lanes rows"]],
        place: Place,
        division: Division,
        *,
        launch_early: bool = False,
    ) -> tuple[Array, Array]:
        """A kernel that fills in the results of the requests that were split, in place.

        From Hopper on it can `launch_early`, and wait on the card for the kernel before it.
        """
        column_blocks = self.width // self.columns
        work = division.candidates * self.lanes * self.rows * column_blocks
        most_rows = min(_LOADS * self.abreast // self.at_once, self.rows)
        groups = pl.cdiv(self.rows, min(pl.cdiv(work, 6 * hopper.multiprocessors()), most_rows))
        out, lse = map(jax.new_ref, results)

        def kernel(parts: Sequence[Ref], division: Any) -> None:
            if launch_early:
                plgpu.griddepcontrol_wait()
            rest, column_block = hopper.divide(lax.axis_index("block"), column_blocks)
            rest, group = hopper.divide(rest, groups)
            candidate, lane = hopper.divide(rest, self.lanes)
            first = division.first_split(candidate)
            rows = [group + row for row in range(0, self.rows, groups)]

            @pl.when(first.total > 1)
            def _() -> None:
                self.merge(parts, (out, lse), place, first, lane, rows, column_block)

        plgpu.kernel(
            kernel,
            grid=(division.candidates * self.lanes * groups * column_blocks,),
            grid_names=("block",),
            compiler_params=hopper.compiler_params(auto_barriers=False),
            kernel_name=f"{name}_merge",
        )(parts, division)
        return jax.freeze(out), jax.freeze(lse)
