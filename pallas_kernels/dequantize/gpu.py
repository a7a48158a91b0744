"""Widening on Hopper. A block takes 64 outputs by 128 inputs, and many blocks hide its latency."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import hopper
from pallas_kernels.hopper import TILE, Ref
from pallas_kernels.quantized import WORDS, QuantizedMatrix, span
from pallas_kernels.streaming import kernel, ring
from pallas_kernels.streaming.ring import RUN
from pallas_kernels.varying import varying_like
from pallas_kernels.widening import is_whole


def unsupported(matrix: QuantizedMatrix, dtype: jnp.dtype) -> str | None:
    """Why this kernel cannot serve this matrix, or None if it can."""
    if len(matrix.shape) != 2 or matrix.shape[0] % TILE or matrix.shape[1] % RUN:
        return f"needs one matrix in whole {TILE} × {RUN} tiles, not {matrix.shape}"
    if not is_whole(matrix):
        return "needs a whole matrix, not one on a mesh"
    return kernel.unsupported(jax.ShapeDtypeStruct((), dtype), matrix)


@jax.jit
def dequantize(matrix: QuantizedMatrix) -> Array:
    """See `pallas_kernels.dequantize`."""
    outputs, inputs = matrix.shape
    out = plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct(matrix.shape, jnp.bfloat16),
        scratch_types={"staged": hopper.operand((TILE, RUN), jnp.dtype(jnp.bfloat16))},
        grid=(outputs // TILE * inputs // RUN,),
        grid_names=("block",),
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="dequantize",
    )(matrix)
    return varying_like(out, *jax.tree.leaves(matrix))


def _kernel(matrix: QuantizedMatrix, out: Ref, *, staged: Ref) -> None:
    tile, run = hopper.divide(lax.axis_index("block"), out.shape[1] // RUN)
    outputs = hopper.chunk(tile, TILE)

    def window(name: str, part: Ref) -> Ref:
        if name == "codes":
            spans = hopper.chunk(run, RUN // span(matrix.element))
            return part.at[spans, hopper.chunk(tile, TILE * WORDS)]
        groups = pl.ds(lax.div(run * RUN, matrix.group), pl.cdiv(RUN, matrix.group))
        return part.at[groups, outputs]

    parts = {name: window(name, part) for name, part in ring.parts_of(matrix).items()}
    codes, scales = ring.unscaled(matrix, parts, run=0)
    weights = codes.astype(jnp.float32)
    if scales:
        weights *= ring.spread([x.astype(jnp.float32) for x in scales])
    if matrix.output_scales is not None:
        source: Ref = matrix.output_scales
        weights *= ring.spread(
            [plgpu.load(source.at[outputs], layout=hopper.ROWS, optimized=False)]
        )
    staged[...] = weights.astype(staged.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged, out.at[outputs, hopper.chunk(run, RUN)])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
