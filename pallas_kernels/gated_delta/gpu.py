"""The gated delta rule on Hopper: the launches, and the kernel that replays.

A state's value columns do not mix. So a block is one warpgroup, which keeps 64 columns of one
head's state in its registers.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool

from pallas_kernels import hopper
from pallas_kernels.gated_delta import gpu_chunks
from pallas_kernels.gated_delta.operands import Saves, States, Updates
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.varying import varying_axes, varying_like

# Each warp has 16 columns to itself, so a sum over rows needs no shared memory.
_BY_COLUMN = plgpu.Layout.TILED(plgpu.Tiling(((8, 64), (8, 16), (4,))), (-4,), (-3, -2), -1)


def unsupported(updates: Updates, states: States) -> str | None:
    """Why these kernels cannot serve these shapes, or None if they can."""
    (_, rows, _, key_width), value_width = updates.k.shape, updates.v.shape[3]
    if updates.k.dtype not in (jnp.bfloat16, jnp.float16):
        return f"needs bfloat16 or float16 keys, not {updates.k.dtype}"
    if key_width not in (64, 128) or value_width % TILE:
        return f"needs keys 64 or 128 wide and values in 64s, not {key_width} and {value_width}"
    if varying_axes(states):  # Pallas cannot write such an array in place.
        return "needs check_vma=False on the shard_map that splits the states"
    return f"needs at most {TILE} rows, not {rows}" if rows > TILE else None


@jax.jit
def prefill(
    q: Array, updates: Updates, states: States, sources: Array, saves: Saves
) -> tuple[Array, States]:
    """See `pallas_kernels.delta_prefill`."""
    pool, chain = jax.new_ref(states), jnp.tri(q.shape[1], dtype=bool)[None]
    out = _in_chunks(q, updates, pool, sources, chain, saves)
    return varying_like(out, q, *updates), jax.freeze(pool)


@jax.jit
def verify(q: Array, updates: Updates, states: States, sources: Array, ancestry: Array) -> Array:
    """See `pallas_kernels.delta_verify`."""
    out = _in_chunks(q, updates, states, sources, ancestry, None)
    return varying_like(out, q, *updates)


def _in_chunks(
    q: Array,
    updates: Updates,
    states: States | Ref,
    sources: Array,
    above: Bool[Array, "groups rows rows"],
    saves: Saves | None,
) -> Array:
    """The runs of a group go in order, through the same blocks."""
    (runs, rows, heads, width), (k, v, g, beta) = updates.v.shape, updates

    def padded(x: Array) -> Array:  # The copy engine moves rows in eights.
        return jnp.pad(x.reshape(runs, rows, -1), ((0, 0), (0, -rows % 8), (0, 0)))

    def whole_tile(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, 0), (0, TILE - rows)))

    # Or XLA would compute each g again for every row that sums it.
    g, beta = lax.optimization_barrier((g.mT, beta.mT))
    totals = jnp.where(above[:, None], g[:, :, None], 0).sum(axis=3)
    bits = whole_tile(above).reshape(-1, rows, 2, 32).astype(jnp.int32) << jnp.arange(32)
    q, k, v = map(padded, (q, k, v))
    inputs = gpu_chunks.Inputs(
        q, k, v, whole_tile(totals), whole_tile(beta), whole_tile(bits.sum(axis=3).mT), sources
    )
    shared = gpu_chunks.Shared.of(states.shape[2], runs // len(above), v.dtype)
    out = plgpu.kernel(
        functools.partial(gpu_chunks.kernel, rows=rows),
        out_type=jax.ShapeDtypeStruct(v.shape, v.dtype),
        scratch_types={"shared": shared},
        grid=(len(above) * heads * width // TILE,),
        grid_names=("block",),
        compiler_params=hopper.compiler_params(),
        kernel_name="delta_verify" if saves is None else "delta_prefill",
    )(inputs, states, saves)
    return out[:, :rows].reshape(updates.v.shape)


@jax.jit
def replay(updates: Updates, states: States, sources: Array, saves: Saves) -> States:
    """See `pallas_kernels.delta_replay`."""
    (runs, _, heads, width), pool = updates.v.shape, jax.new_ref(states)
    shape = states.shape[2], TILE

    def load(ref: Ref, axis: int) -> Array:
        line = plgpu.load(ref, layout=_BY_COLUMN.reduce(1 - axis), optimized=False)
        return _spread(line.astype(jnp.float32), shape, axis)

    def kernel(updates: Updates, sources: Ref, saves: Saves) -> None:
        rest, part = hopper.divide(lax.axis_index("block"), width // TILE)
        (run, head), columns = hopper.divide(rest, heads), hopper.chunk(part, TILE)
        key_head = lax.div(head, heads // updates.k.shape[2])

        def advance(row: Array, state: Array) -> Array:
            k = load(updates.k.at[run, row, key_head], axis=0)
            v = load(updates.v.at[run, row, head, columns], axis=1)
            state *= jnp.exp(updates.g[run, row, head])
            error = v - _spread((k * state).sum(axis=0), shape, 1)
            return state + k * (error * updates.beta[run, row, head])

        def save(n: Array, held: tuple[Array, Array]) -> tuple[Array, Array]:
            (done, state), slot = held, saves.slots[run, n]
            end = jnp.where(slot < 0, done, saves.rows[run, n] + 1)
            state = lax.fori_loop(done, end, advance, state)

            @pl.when(slot >= 0)
            def _() -> None:
                hopper.store_unoptimized(pool.at[slot, head, :, columns], state)

            return end, state

        source = sources[run]
        first = pool.at[jnp.maximum(source, 0), head, :, columns]
        state = lax.cond(
            source >= 0,
            lambda: plgpu.load(first, layout=_BY_COLUMN, optimized=False),
            lambda: plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _BY_COLUMN),
        )
        lax.fori_loop(0, saves.slots.shape[1], save, (jnp.int32(0), state))

    plgpu.kernel(
        kernel,
        grid=(runs * heads * width // TILE,),
        grid_names=("block",),
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="delta_replay",
    )(updates, sources, saves)
    return jax.freeze(pool)


def _spread(line: Array, shape: tuple[int, int], axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(line, shape, [axis]), _BY_COLUMN)
