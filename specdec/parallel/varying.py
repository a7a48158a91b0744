"""What `jax.shard_map` must be told about the first value of a loop."""

from typing import Any

import jax

from pallas_kernels.varying import varying_axes


def varying[T](tree: T, like: Any) -> T:
    """Marks arrays as differing between ranks wherever those of `like` do."""

    def mark(x: jax.Array) -> jax.Array:
        missing = tuple(varying_axes(like) - varying_axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)
