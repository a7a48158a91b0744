"""Products of a few rows by the thin kernel, on one device or on each rank's share of a matrix."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from pallas_kernels import thin_matmul, thin_matmul_implementation
from pallas_kernels.backends import target_device
from pallas_kernels.quantized import Matrix
from specdec.layers.norms import LayerNorm, RMSNorm
from specdec.parallel.layout import AXES, Layout
from specdec.parallel.matrices import divided

type Split = Literal["outputs", "inputs"] | None
"""Which of a matrix's axes the ranks share. With None each has all of it."""


def by_kernel(
    x: Array,
    layout: Layout,
    matrices: Sequence[Matrix],
    split: Split,
    ahead: Sequence[Matrix],
    *,
    norm: RMSNorm | None = None,
    gated: bool = False,
    residual: Array | None = None,
) -> list[Array] | None:
    """Each product, or the gated one. None if no kernel fits: XLA does best with each apart."""
    if not any(map(layout.axis, AXES)):
        return _launch(x, layout, matrices, ahead, norm, gated, residual)
    sizes = [matrix.shape[split == "inputs"] for matrix in matrices]
    axes, *others = {layout.split(size) if split else None for size in sizes}
    whole_rows = x.ndim == 3 and layout.rows == P("dp", None) and len(x) % layout.size("dp") == 0
    if target_device().platform != "gpu" or others or not whole_rows:
        return None
    outputs, inputs = (None, axes) if split == "inputs" else (axes, None)

    def local(x: Array, norm: RMSNorm | None, *matrices: Matrix) -> list[Array] | None:
        products = _launch(x, layout, matrices, (), norm, gated, None)
        return jax.lax.psum(products, inputs) if inputs else products

    cut, specs = zip(*(divided(m, layout.mesh, P(outputs, inputs)) for m in matrices), strict=True)
    run = layout.shard_map(local, (P("dp", None, inputs), P(), *specs), P("dp", None, outputs))
    products = run(x, norm, *cut)
    return products if products is None or residual is None else [residual + products[0]]


def _launch(
    x: Array,
    layout: Layout,
    matrices: Sequence[Matrix],
    ahead: Sequence[Matrix],
    norm: RMSNorm | None,
    gated: bool,
    residual: Array | None,
) -> list[Array] | None:
    rows = jax.ShapeDtypeStruct((math.prod(x.shape[:-1]), x.shape[-1]), matrices[0].dtype)
    choice = thin_matmul_implementation(rows, matrices, implementation=layout.other_kernels)
    if choice.name == "xla":
        return None
    if isinstance(norm, LayerNorm):
        x, norm = norm(x), None
    joined = thin_matmul(
        x.astype(rows.dtype).reshape(rows.shape),
        matrices,
        norm=None if norm is None else (norm.weight[...], norm.eps),
        norm_offset=0.0 if norm is None else norm.offset,
        gated=gated,
        residual=None if residual is None else residual.reshape(rows.shape[0], -1),
        ahead=ahead,
        dtype=None if residual is None else residual.dtype,
    ).reshape(*x.shape[:-1], -1)
    ends = itertools.accumulate(matrix.shape[0] for matrix in matrices[:-1])
    return [joined] if gated else jnp.split(joined, list(ends), axis=-1)
