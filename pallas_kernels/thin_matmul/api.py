"""Thin matmul: a few rows times one or more matrices, which takes as long as reading those does."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import Choice, Implementation, Kernels, Shaped, choose
from pallas_kernels.quantized import Matrix, QuantizedMatrix
from pallas_kernels.thin_matmul import reference

_KERNELS = Kernels("thin_matmul", ("mosaic_gpu",))


def thin_matmul(
    rows: Float[Array, "rows inputs"],
    matrices: Sequence[Matrix],
    *,
    norm: tuple[Float[Array, " inputs"], float] | None = None,
    norm_offset: float = 0.0,
    gated: bool = False,
    residual: Float[Array, "rows outputs"] | None = None,
    ahead: Sequence[Matrix] = (),
    dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "rows outputs"]:
    """`rows @ matrix.T` for each of `matrices`, side by side, without joining the matrices.

    Args:
        matrices: Each `[outputs, inputs]`, in the type of the rows or quantised.
        norm: The weight and the epsilon of an RMS norm that the rows go through first.
        norm_offset: Is added to that weight, which some models store less 1.
        gated: There are two matrices, and the result is SwiGLU's: the SiLU of the first product
            times the second.
        residual: Is added to the result, whose type it has. Not for several products side by side.
        ahead: The matrices that will be multiplied next. A kernel starts to fetch them as it ends.
        dtype: Of the result, if not that of the rows.
    """
    (gains, eps), dtype = norm or (None, 0.0), jnp.dtype(dtype or rows.dtype)
    for matrix in matrices:
        chex.assert_equal(matrix.shape[1:], rows.shape[1:])
        if not isinstance(matrix, QuantizedMatrix):
            chex.assert_type(matrix, rows.dtype)
    if gains is not None:
        chex.assert_shape(gains, rows.shape[1:])
    if gated or residual is not None:
        chex.assert_equal([x.shape for x in matrices], (1 + gated) * [matrices[0].shape])
    if residual is not None:
        chex.assert_shape(residual, (len(rows), matrices[0].shape[0]))
        chex.assert_type(residual, dtype)
    operands = rows, list(matrices), gains, residual
    options: dict[str, Any] = {"eps": eps, "offset": norm_offset, "gated": gated, "dtype": dtype}
    if thin_matmul_implementation(rows, matrices, implementation=implementation).name == "xla":
        return reference.thin_matmul(*operands, **options)
    return _on_hopper(options, operands, list(ahead))


def thin_matmul_implementation(
    rows: Shaped,
    matrices: Sequence[Matrix | Shaped],
    *,
    implementation: Implementation | None = None,
) -> Choice:
    """The back end that `thin_matmul` would run."""
    return choose(_KERNELS, implementation, rows, matrices)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _on_hopper(options: dict[str, Any], operands: tuple, ahead: list[Matrix]) -> Array:
    return _KERNELS.module("mosaic_gpu").thin_matmul(*operands, ahead, **options)


@_on_hopper.defjvp
def _(options: dict[str, Any], primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(partial(reference.thin_matmul, **options), primals[0], tangents[0])
