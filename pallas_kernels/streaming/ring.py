"""A warpgroup streams 64 outputs of a matrix through a ring in shared memory, and multiplies.

The matrix is the tensor cores' left operand, whose height is fixed at 64 and which may come from
registers, where quantised weights are widened. The rows are the right one, which may be 8 wide.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import hopper
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.quantized import INT4_ZERO, WORDS, Matrix, QuantizedMatrix, scale_values, span
from pallas_kernels.streaming import unpacking

RUN = 128  # The inputs that are widened at a time.
TURNED = plgpu.Layout.WGMMA_TRANSPOSED  # For the transpose of rows in shared memory.


def parts_of(matrix: Matrix | Ref) -> dict[str, Any]:
    """What goes through the ring."""
    if not isinstance(matrix, QuantizedMatrix):
        return {"plain": matrix}
    parts = {"codes": matrix.codes, "scales": matrix.scales, "zeros": matrix.zeros}
    return {name: part for name, part in parts.items() if part is not None}


class RingShape(NamedTuple):
    """Each of `stages` holds `depth` inputs of `height` rows, and of `factors` matrices."""

    stages: int
    depth: int
    height: int
    factors: int

    def scratch(
        self, rows: Array, matrix: Matrix, warpgroups: int, gains: Array | None = None
    ) -> dict[str, Any]:
        """A ring for each warpgroup."""
        slots = warpgroups * self.stages

        def buffer(name: str, dtype: jnp.dtype) -> pl.MemoryRef:
            if not isinstance(matrix, QuantizedMatrix):
                return hopper.operand((slots, self.factors, TILE, self.depth), dtype)
            if name == "codes":
                shape = self.depth // span(matrix.element), TILE * WORDS
            else:  # At least two groups, since a copy is a multiple of 128 bytes long.
                shape = max(self.depth // matrix.group, 2), TILE
            return plgpu.SMEM((slots, self.factors, *shape), dtype)

        weights = {name: buffer(name, part.dtype) for name, part in parts_of(matrix).items()}
        copies = 1 + (gains is not None) + self.factors * len(weights)
        return {
            "rows": hopper.operand((slots, self.height, self.depth), rows.dtype),
            "gains": None if gains is None else plgpu.SMEM((slots, self.depth), gains.dtype),
            "weights": weights,
            "loaded": plgpu.Barrier(num_arrivals=copies, num_barriers=slots),
        }

    def nbytes(self, rows: Array, matrix: Matrix) -> int:
        """Of one warpgroup's ring."""
        ring = self.scratch(rows, matrix, 1)
        buffers = ring["rows"], *ring["weights"].values()
        return sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in buffers)


@dataclasses.dataclass(frozen=True)
class Ring:
    """One warpgroup's share of `RingShape.scratch`, for matrices that are stored `like` one."""

    shape: RingShape
    like: Matrix | Ref
    warpgroup: Array
    rows: Ref
    gains: Ref
    weights: dict[str, Ref]
    loaded: Ref

    def fetch_rows(self, rows: Ref, own: pl.Slice, gains: Ref, step: Array, slot: Array) -> None:
        inputs, loaded = hopper.chunk(step, self.shape.depth), self.loaded.at[slot]
        plgpu.copy_gmem_to_smem(rows.at[own, inputs], self.rows.at[slot], loaded)
        if gains is not None:
            plgpu.copy_gmem_to_smem(gains.at[inputs], self.gains.at[slot], loaded)

    def fetch_weights(
        self, matrix: Ref, tile: Sequence[Array], factor: int, step: Array, slot: Array
    ) -> None:
        """`tile` is a place in the stack, if there is one, and then which 64 outputs."""
        *stack, outputs = tile
        for name, source in parts_of(matrix).items():
            target = self.weights[name].at[slot, factor]
            length, width = target.shape
            if name == "plain":
                window = hopper.chunk(outputs, length), hopper.chunk(step, width)
            elif name == "codes":
                window = hopper.chunk(step, length), hopper.chunk(outputs, width)
            else:
                first = lax.div(step * self.shape.depth, matrix.group)
                window = pl.ds(first, length), hopper.chunk(outputs, width)
            plgpu.copy_gmem_to_smem(source.at[*stack, *window], target, self.loaded.at[slot])

    def start(self, fetch: Callable[[Array, Array], None], first: Array, steps: Array) -> None:
        """Fills the ring. `fetch(step, slot)` fetches the rows, and the weights of each factor."""
        turns = jnp.minimum(self.shape.stages, steps)
        pl.loop(0, turns)(lambda turn: fetch(first + turn, self._slot(turn)))

    def multiply(
        self, fetch: Callable[[Array, Array], None], first: Array, steps: Array, offset: float
    ) -> list[Float[Array, "tile height"]]:
        """Each factor's product over `steps` steps from `first` on, without its output scales.

        Gains, plus `offset`, multiply the rows first. One more result then has parts of the rows'
        sums of squares.
        """
        stages, _, height, factors = self.shape

        def absorb(turn: Array, totals: list[Array]) -> list[Array]:
            slot = self._slot(turn)
            plgpu.barrier_wait(self.loaded.at[slot])
            squares = [self._apply_gains(total, slot, offset) for total in totals[factors:]]
            totals = [self._add(totals[factor], slot, factor) for factor in range(factors)]

            @pl.when(turn + stages < steps)
            def _refill() -> None:
                plgpu.commit_smem()  # Every warp has read the slot.
                fetch(first + turn + stages, slot)

            return totals + squares

        totals = factors * [hopper.zero_tile(height)]
        if self.gains is not None:
            totals.append(plgpu.layout_cast(jnp.zeros((TILE, height), jnp.float32), TURNED))
        totals = lax.fori_loop(0, steps, absorb, totals)
        return [plgpu.layout_cast(total, hopper.MATRIX) for total in totals]

    def _slot(self, turn: Array) -> Array:
        return self.warpgroup * self.shape.stages + lax.rem(turn, self.shape.stages)

    def _apply_gains(self, squares: Array, slot: Array, offset: float) -> Array:
        place = self.rows.at[slot].transpose((1, 0))
        rows = plgpu.load(place, layout=TURNED)
        gains = plgpu.load(self.gains.at[slot], layout=TURNED.reduce(1), optimized=False)
        gains = plgpu.layout_cast(lax.broadcast_in_dim(gains, rows.shape, [0]), TURNED)
        if offset:  # In 16 bits, the sum would lose most of a small weight.
            gained = rows.astype(jnp.float32) * (gains.astype(jnp.float32) + offset)
            place[...] = gained.astype(rows.dtype)
        else:
            place[...] = rows * gains
        plgpu.commit_smem()
        wide = rows.astype(jnp.float32)
        wide *= wide
        return sum((wide[n : n + TILE] for n in range(0, len(wide), TILE)), start=squares)

    def _add(self, total: Array, slot: Array, factor: int) -> Array:
        parts = {name: ring.at[slot, factor] for name, ring in self.weights.items()}
        if not isinstance(self.like, QuantizedMatrix):
            return hopper.matmul_add(total, parts["plain"], self.rows.at[slot].transpose((1, 0)))
        for run in range(self.shape.depth // RUN):
            rows = self.rows.at[slot, :, hopper.chunk(run, RUN)].transpose((1, 0))
            total = _add_run(total, *unscaled(self.like, parts, run), rows)
        return total


def unscaled(
    like: QuantizedMatrix, parts: dict[str, Ref], run: int
) -> tuple[Float[Array, "tile run"], list[Float[Array, " tile"]]]:
    """A run's codes less their zeros, in bfloat16, and the scales of each of its groups."""

    def of_each_group(name: str) -> list[Float[Array, " tile"]]:
        groups = range(run * RUN // like.group, pl.cdiv((run + 1) * RUN, like.group))
        return [plgpu.load(parts[name].at[n], layout=hopper.ROWS, optimized=False) for n in groups]

    codes = parts["codes"].at[hopper.chunk(run, RUN // span(like.element))]
    weights = unpacking.unpack(codes, like.element)
    if "zeros" in parts:
        zeros = [x.astype(jnp.float32) + unpacking.INT4_BIAS for x in of_each_group("zeros")]
        weights -= spread([x.astype(weights.dtype) for x in zeros])
    elif like.element == "int4":
        weights -= INT4_ZERO + unpacking.INT4_BIAS
    return weights, [scale_values(x) for x in of_each_group("scales")] if "scales" in parts else []


def spread(groups: list[Float[Array, " tile"]]) -> Float[Array, "tile run"]:
    return jnp.concatenate([hopper.across(x, RUN // len(groups)) for x in groups], axis=1)


def _add_run(
    total: Array, weights: Array, scales: list[Array], rows: Ref
) -> Float[Array, "tile height"]:
    if not scales:
        return hopper.matmul_add(total, weights, rows)
    height = total.shape[1]
    if len(scales) == 1 and height < RUN:  # The product has fewer numbers to scale.
        product = hopper.matmul_add(hopper.zero_tile(height), weights, rows)
        return total + product * hopper.across(scales[0].astype(jnp.float32), height)
    wide = jnp.promote_types(scales[0].dtype, weights.dtype)
    scaled = weights.astype(wide) * spread([x.astype(wide) for x in scales])
    return hopper.matmul_add(total, scaled.astype(weights.dtype), rows)
