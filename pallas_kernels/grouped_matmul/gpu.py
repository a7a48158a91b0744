"""Grouped matmul on Hopper.

A block multiplies one tile of a group's rows by some rows of that group's matrix. A tile may
overhang its group, so every tile gets rows of its own in the output, and XLA picks the real ones.
The kernel here takes 16-bit matrices in whole tiles, and the streaming kernel all others.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import hopper
from pallas_kernels.hopper import Ref
from pallas_kernels.quantized import Matrix, QuantizedMatrix
from pallas_kernels.streaming import kernel as streaming
from pallas_kernels.streaming.kernel import ALIGN, Items
from pallas_kernels.varying import varying_like

_OUTPUTS, _INPUTS = 128, 64  # Of a block, and of one step of its loop.

unsupported = streaming.unsupported


@jax.jit
def grouped_matmul(rows: Array, matrices: Matrix, group_sizes: Array) -> Array:
    """See `pallas_kernels.grouped_matmul`."""
    count, (groups, outputs, _) = len(rows), matrices.shape
    streamed = isinstance(matrices, QuantizedMatrix) or outputs % _OUTPUTS > 0
    heights = (16, 32, 64) if streamed else (64,)
    tile = next((height for height in heights if 64 * count <= height**2 * groups), 128)
    rows = jnp.pad(rows, ((0, max(-count % ALIGN, tile - count)), (0, 0)))

    ends = jnp.cumsum(group_sizes)
    firsts = (ends - group_sizes) // ALIGN * ALIGN
    tiles = jnp.where(group_sizes > 0, -((firsts - ends) // tile), 0)
    tile_ends = jnp.cumsum(tiles)
    index = jnp.arange(min(count, (count + ALIGN * groups) // tile + groups))
    group = (tile_ends <= index[:, None]).sum(axis=1)  # `groups` for a block with no work
    start = jnp.minimum(
        firsts[group] + (index - (tile_ends - tiles)[group]) * tile, len(rows) - tile
    )
    items = Items(group.astype(jnp.int32), (start // ALIGN).astype(jnp.int32))
    if streamed:
        products = streaming.multiply(rows, [matrices], tile, rows.dtype, items=items)
    else:
        products = _multiply(rows, matrices, tile, items)

    row = jnp.arange(count)
    own = (ends <= row[:, None]).sum(axis=1)
    item = (tile_ends - tiles)[own] + (row - firsts[own]) // tile
    products = varying_like(products, rows, group_sizes, *jax.tree.leaves(matrices))
    return products[item * tile + row - start[item]]


def _multiply(rows: Array, matrices: Matrix, tile: int, items: Items) -> Array:
    # Either way two blocks fit a multiprocessor, and one's epilogue hides behind the other's loop.
    stages, outputs = 4 if tile == 64 else 3, matrices.shape[1]
    return plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((len(items.groups) * tile, outputs), rows.dtype),
        scratch_types={
            "row_ring": hopper.operand((stages, tile, _INPUTS), rows.dtype),
            "matrix_ring": hopper.operand((stages, _OUTPUTS, _INPUTS), rows.dtype),
            "loaded": plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        },
        grid=(len(items.groups) * outputs // _OUTPUTS,),
        grid_names=("block",),
        compiler_params=hopper.compiler_params(),
        kernel_name="grouped_matmul",
    )(rows, matrices, *items)


def _kernel(
    rows: Ref,
    matrices: Ref,
    groups: Ref,
    starts: Ref,
    out: Ref,
    *,
    row_ring: Ref,
    matrix_ring: Ref,
    loaded: Ref,
) -> None:
    (stages, tile, _), steps = row_ring.shape, rows.shape[1] // _INPUTS
    item, column = hopper.divide(lax.axis_index("block"), matrices.shape[1] // _OUTPUTS)
    group, own_rows = groups[item], pl.ds(pl.multiple_of(starts[item] * ALIGN, ALIGN), tile)

    def fetch(step: Array | int, stage: Array | int) -> None:
        inputs, barrier = hopper.chunk(step, _INPUTS), loaded.at[stage]
        plgpu.copy_gmem_to_smem(rows.at[own_rows, inputs], row_ring.at[stage], barrier)
        source = matrices.at[group, hopper.chunk(column, _OUTPUTS), inputs]
        plgpu.copy_gmem_to_smem(source, matrix_ring.at[stage], barrier)

    def accumulate(acc: Ref) -> Array:
        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(loaded.at[stage])
            plgpu.wgmma(acc, row_ring.at[stage], matrix_ring.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(1)  # The step before is done, so its stage can be filled again.

            @pl.when((step > 0) & (step - 1 + stages < steps))
            def _() -> None:
                fetch(step - 1 + stages, lax.rem(step - 1, stages))

        return acc[...]

    @pl.when(group < matrices.shape[0])
    def _multiply() -> None:
        for step in range(min(stages, steps)):
            fetch(step, step)
        product = pl.run_scoped(accumulate, plgpu.ACC((tile, _OUTPUTS), jnp.float32))
        halves = range(_OUTPUTS // _INPUTS)  # They leave through the ring, which is free now.
        hopper.sync_warps()
        for half in halves:
            row_ring[half] = product[:, half * _INPUTS : (half + 1) * _INPUTS].astype(out.dtype)
        plgpu.commit_smem()
        for half in halves:
            place = hopper.chunk(item, tile), hopper.chunk(column * len(halves) + half, _INPUTS)
            plgpu.copy_smem_to_gmem(row_ring.at[half], out.at[place])
        plgpu.wait_smem_to_gmem(0)
