"""GQA's norms, RoPE and write to the pages as one kernel."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels import HeadNorms, Turns, rotary_implementation, rotate_and_store
from specdec.memory.kind import LayerCache
from specdec.memory.paged import NOWHERE, PagedView
from specdec.memory.view import View

_FEW_ROWS = 512
"""The kernel saves launches. With more rows it is the bytes that count, and it saves none."""


def has_kernel(view: View, cache: LayerCache, width: int, dtype: jnp.dtype) -> bool:
    if not isinstance(view, PagedView) or view.layout.mesh is not None:
        return False
    if view.positions.size > _FEW_ROWS:
        return False
    heads, pool = jax.ShapeDtypeStruct((1, 3, width), dtype), cache.stored["keys"]
    choice = rotary_implementation(heads, pool, implementation=view.layout.other_kernels)
    return choice.name != "xla"


def rotated_and_written(
    view: View,
    cache: LayerCache,
    heads: Float[Array, "batch rows all_heads width"],
    turns: Turns,
    norms: HeadNorms | None,
) -> tuple[Float[Array, "batch rows heads width"], LayerCache]:
    """The queries and the cache, for a pass that `has_kernel`."""
    assert isinstance(view, PagedView)
    (pages,), size = view.pages[cache.memory.retention], view.layout.page_size
    slots = jnp.where(pages == NOWHERE, -1, pages * size + view.offsets)
    flat, turns, slots = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (heads, turns, slots))
    pools = cache.stored["keys"], cache.stored["values"]
    q, keys, values = rotate_and_store(flat, turns, *pools, slots, norms=norms)
    cache = cache.storing({"keys": keys, "values": values})
    return q.reshape(*heads.shape[:2], *q.shape[1:]), cache
