"""Spreads a matrix over ranks as its `[*stack, outputs, inputs]` shape says, quantised or not."""

import math
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.quantized import Matrix, QuantizedMatrix


def is_quantized(node: Any) -> bool:
    """As `is_leaf`, this makes a map over a model see whole matrices."""
    return isinstance(node, QuantizedMatrix)


def input_ranks(mesh: Mesh | AbstractMesh, spec: P, ndim: int) -> int:
    """How many share the last axis of an array with `ndim` axes."""
    names = spec[ndim - 1] if len(spec) == ndim else None
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(names))


def divided(matrix: Matrix, mesh: Mesh | AbstractMesh | None, spec: P) -> tuple[Matrix, Any]:
    """The same weights in a form that `spec` can cut, and the spec of each of its arrays."""
    if not isinstance(matrix, QuantizedMatrix) or mesh is None:
        return matrix, spec
    ndim = len(matrix.shape)
    matrix = matrix.cut(input_ranks(mesh, spec, ndim))
    *stack, outputs, inputs = tuple(spec) + (None,) * (ndim - len(spec))
    return matrix, jax.tree.map(
        lambda x: P(*stack, inputs, outputs) if x.ndim == ndim else P(*stack, outputs), matrix
    )


def put_matrix(matrix: Matrix, sharding: Sharding | None) -> Matrix:
    """`jax.device_put`. Scales stay exact where the ranks cut a group."""
    if not isinstance(sharding, NamedSharding):
        return jax.device_put(matrix, sharding)
    matrix, specs = divided(matrix, sharding.mesh, sharding.spec)
    return jax.device_put(matrix, jax.tree.map(lambda spec: sharding.update(spec=spec), specs))
