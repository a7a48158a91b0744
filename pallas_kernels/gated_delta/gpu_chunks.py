"""The kernel that solves up to 64 rows at once on the tensor cores; `reference` has the algebra.

Sums are in float32, and so is the state between runs. The triangular system is inverted with
float16 operands, whose range suffices because keys are no longer than 1.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float

from pallas_kernels import hopper
from pallas_kernels.gated_delta.operands import CARRIED, Saves
from pallas_kernels.hopper import MATRIX, ROWS, TILE, Ref

type Square = Float[Array, "64 64"]

_SPOILT = -1e30  # Stands for a G that is NaN, wherever that would reach other rows.


class Inputs(NamedTuple):
    """`q`, `k` and `v` are `[runs, rows, heads * width]`.

    Attributes:
        totals: G, which like `beta` is `[runs, heads, 64]`.
        above: `[groups, 2, 64]`: for each row, a bit for each row that is it or above it.
    """

    q: Ref
    k: Ref
    v: Ref
    totals: Ref
    beta: Ref
    above: Ref
    sources: Ref


class Shared(NamedTuple):
    """A block's shared memory: a ring of inputs, and the right operands of products."""

    q: Ref
    k: Ref
    v: Ref
    system: Ref
    inverse: Ref
    state: Ref
    values: Ref
    out: Ref
    loaded: Ref

    @classmethod
    def of(cls, key_width: int, steps: int, dtype: jnp.dtype) -> Self:
        stages, square = min(steps, 2), (TILE, TILE)
        return cls(
            q=hopper.operand((stages, TILE, key_width), dtype),
            k=hopper.operand((stages, TILE, key_width), dtype),
            v=hopper.operand((stages, *square), dtype),
            system=hopper.operand(square, jnp.dtype(jnp.float16)),
            inverse=hopper.operand(square, jnp.dtype(jnp.float16)),
            state=hopper.operand((key_width, TILE), dtype),
            values=hopper.operand(square, dtype),
            out=hopper.operand(square, dtype),
            loaded=plgpu.Barrier(num_arrivals=3, num_barriers=stages),
        )


def kernel(
    inputs: Inputs, states: Ref, saves: Saves | None, out: Ref, *, shared: Shared, rows: int
) -> None:
    (runs, height, _), (_, heads, key_width, width) = out.shape, states.shape
    steps, stages = runs // inputs.above.shape[0], shared.q.shape[0]
    group, column = hopper.divide(lax.axis_index("block"), heads * width // TILE)
    head, part = hopper.divide(column, width // TILE)
    key_head = lax.div(head, heads * key_width // inputs.k.shape[2])
    rings = (shared.q, key_head), (shared.k, key_head), (shared.v, column)

    def own(slot: Array) -> Ref:
        return states.at[slot, head, :, hopper.chunk(part, TILE)]

    def fetch(step: Array | int, stage: Array | int) -> None:
        for source, (ring, index) in zip(inputs[:3], rings, strict=True):
            plgpu.copy_gmem_to_smem(
                source.at[group * steps + step, :, hopper.chunk(index, ring.shape[2])],
                ring.at[stage, :height],
                shared.loaded.at[stage],
            )

    def solve(step: Array, state: Array) -> Array:
        run, stage = group * steps + step, lax.rem(step, stages)
        q, k, v = (ring.at[stage] for ring, _ in rings)
        source, totals = inputs.sources[run], inputs.totals.at[run, head]
        state = lax.cond(
            source >= 0,
            lambda: plgpu.load(own(source), layout=MATRIX, optimized=False),
            lambda: jnp.where(source == CARRIED, state, 0),
        )
        total, beta = _down(totals), _down(inputs.beta.at[run, head])
        decay = jnp.where(above, jnp.exp(_finite(total) - _finite(_along(totals))), 0)

        plgpu.barrier_wait(shared.loaded.at[stage])
        shared.state[...] = state.astype(out.dtype)
        inverse = _inverse(beta * decay * _product(k, k.transpose((1, 0))), shared, rows)
        predicted = jnp.exp(_finite(total)) * _product(k, shared.state)
        error = plgpu.load(v, layout=MATRIX).astype(jnp.float32) - predicted
        u = _product(inverse.astype(out.dtype), _operand(shared.values, beta * error))
        scores = (decay * _product(q, k.transpose((1, 0)))).astype(out.dtype)
        result = jnp.exp(total) * _product(q, shared.state)
        result = hopper.matmul_add(result, scores, _operand(shared.values, u))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        written = out.at[run, :, hopper.chunk(column, TILE)]
        plgpu.copy_smem_to_gmem(_operand(shared.out, result).at[:height], written)
        if saves is None:
            return state

        def state_after(row: Array | int) -> Array:
            last = totals[row]
            left = jnp.where(_index(0) <= row, jnp.exp(_finite(last) - _finite(total)), 0)
            added = _operand(shared.values, left * u)
            return hopper.matmul_add(state * jnp.exp(last), k.transpose((1, 0)), added)

        @pl.loop(0, saves.slots.shape[1])
        def _save(n: Array) -> None:
            slot = saves.slots[run, n]
            pl.when(slot >= 0)(
                lambda: hopper.store_unoptimized(own(slot), state_after(saves.rows[run, n]))
            )

        carried = state_after(rows - 1)
        pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))
        return carried

    for stage in range(stages):
        if height < TILE:  # The copies leave the other rows as they are.
            for ring, _ in rings:
                _operand(ring.at[stage], hopper.zero_tile(ring.shape[2]))
        fetch(stage, stage)
    above = _unpacked(inputs.above.at[group])
    empty = plgpu.layout_cast(jnp.zeros((key_width, TILE), jnp.float32), MATRIX)
    lax.fori_loop(0, steps, solve, empty)
    plgpu.wait_smem_to_gmem(0)


def _inverse(system: Square, shared: Shared, rows: int) -> Square:
    """As in `reference`. The inverse so far is block-diagonal, so corners can be cut out late."""
    i, j = _index(0), _index(1)

    def corners(x: Array, level: Array | int) -> Array:
        return jnp.where((i > j) & (lax.shift_right_logical(i ^ j, level) == 1), -x, 0)

    def join(level: Array, inverse: Array) -> Array:
        blocks = _operand(shared.inverse, inverse)
        left = corners(_product(inverse.astype(jnp.float16), shared.system), level)
        return hopper.matmul_add(inverse, left.astype(jnp.float16), blocks)

    _operand(shared.system, system)
    pairs = jnp.where(i != j, corners(system, 0), 1)
    return lax.fori_loop(1, (rows - 1).bit_length(), join, pairs)


def _product(a: Array | Ref, b: Ref) -> Square:
    return hopper.matmul_add(hopper.zero_tile(TILE), a, b)


def _operand(ref: Ref, value: Array) -> Ref:
    ref[...] = value.astype(ref.dtype)
    plgpu.commit_smem()
    return ref


def _index(axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=MATRIX)


def _down(ref: Ref) -> Array:
    """A number for each row, repeated along it."""
    return hopper.across(plgpu.load(ref, layout=ROWS, optimized=False), TILE)


def _along(ref: Ref) -> Square:
    """A number for each column, repeated down it."""
    line = plgpu.load(ref, layout=MATRIX.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(line, (TILE, TILE), [1]), MATRIX)


def _unpacked(words: Ref) -> Bool[Array, "64 64"]:
    word = jnp.where(_index(1) < 32, _down(words.at[0]), _down(words.at[1]))
    return lax.shift_right_logical(word, _index(1) & 31) & 1 == 1


def _finite(total: Array) -> Array:
    return jnp.where(total > _SPOILT, total, _SPOILT)
