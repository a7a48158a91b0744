"""What `shard_map` must be told about a kernel's results."""

import jax
from jax import lax
from jaxtyping import Array


def varying_axes(operands: object) -> frozenset[str]:
    """The mesh axes along which any array in a tree differs between ranks."""
    types = [jax.typeof(x) for x in jax.tree.leaves(operands)]
    return frozenset(axis for t in types for axis in t.manual_axis_type.varying)


def varying_like[T](results: T, *operands: Array | None) -> T:
    """Marks a kernel's results as differing between ranks wherever its operands do."""
    axes = tuple(varying_axes(operands))
    return lax.pcast(results, axes, to="varying") if axes else results
