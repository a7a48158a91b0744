"""Latent attention with heads expanded, for a prefill pass that is a long stretch of one prompt.

That takes under a third of the arithmetic for each query, but first expands all the prompt's keys.
"""

from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from pallas_kernels import expanded_mla, expanded_mla_implementation
from pallas_kernels.backends import target_device
from specdec.memory.kind import LayerCache
from specdec.memory.paged import PagedView
from specdec.memory.view import View
from specdec.parallel.attention import Attended

_PIECE = 64
"""The rows of a piece of a prompt. A round's passes have fewer."""
_LEAST_QUERIES = 256
"""Expanding a key costs what some 170 queries save on it."""


def expanded_or(
    absorbed: Callable[[], Array],
    q: Float[Array, "batch rows heads key_width"],
    up: Float[Array, "heads outputs rank"],
    view: View,
    cache: LayerCache,
    scale: float,
    value_width: int,
) -> Float[Array, "batch rows heads value_width"]:
    """Attends with heads expanded where that pays, and otherwise gives `absorbed()`."""
    if not (isinstance(view, PagedView) and _may_pay(q, up, view, cache, value_width)):
        return absorbed()

    def attend(q: Array, latents: Array, tables: Array, limits: Array, up: Array) -> Attended:
        # The pieces join in one row, which has the table of any that sees a key.
        table = tables[limits[0].max(axis=1).argmax(), None]
        joined = q.reshape(1, -1, *q.shape[2:]), up, latents, table, limits.reshape(1, -1)
        out, lse = expanded_mla(*joined, scale=scale, value_width=value_width)
        return out.reshape(*q.shape[:3], -1), lse.reshape(q.shape[:3])

    def expanded() -> Array:
        # Context-parallel ranks gather `up`, which is less than they save on queries and outputs.
        spec = P(view.layout.axis("tp", dividing=len(up)))
        return view.attend_to_latents(attend, q, cache, (up, spec))[0]

    return jax.lax.cond(_is_one_prompt(view, cache), expanded, absorbed)


def _may_pay(q: Array, up: Array, view: PagedView, cache: LayerCache, value_width: int) -> bool:
    layout, (batch, rows), stored = view.layout, q.shape[:2], cache.stored["latents"]
    if rows < _PIECE or batch // layout.size("dp") * rows < _LEAST_QUERIES:
        return False
    pool = jax.ShapeDtypeStruct((len(stored), layout.page_size, stored.shape[2]), stored.dtype)
    name = expanded_mla_implementation(q, up, pool, value_width=value_width).name
    # On an accelerator, a kernel for the absorbed form beats XLA's code for this one.
    fast = name != "xla" or target_device().platform == "cpu"
    return fast and layout.implementation in (None, name)


def _is_one_prompt(view: PagedView, cache: LayerCache) -> Bool[Array, ""]:
    """Whether each data-parallel shard's pieces are of one request, and some shard's are many."""
    counts = view.counts.reshape(view.layout.size("dp"), -1)
    tables = view.page_tables[cache.memory.retention].reshape(*counts.shape, -1)
    fullest = jax.vmap(lambda table, count: table[count.argmax()])(tables, counts)
    alike = (tables == fullest[:, None]).all(axis=2) | (counts == 0)
    return alike.all() & (counts.sum(axis=1).max() >= _LEAST_QUERIES)
