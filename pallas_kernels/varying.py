"""What `shard_map` must be told about a kernel's results."""

import jax
from jax import lax
from jaxtyping import Array


def varying_like[T](results: T, *operands: Array | None) -> T:
    """Marks a kernel's results as differing between ranks wherever its operands do."""
    types = [jax.typeof(x) for x in jax.tree.leaves(operands)]
    axes = tuple({axis for t in types for axis in t.manual_axis_type.varying})
    return lax.pcast(results, axes, to="varying") if axes else results
