"""What a causal convolution reads. A *line* is the inputs just before a run of rows, then its own.

`recent` is the pool: for each page, the last inputs so far. A negative page stands for zeros.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels.gated_delta.operands import CARRIED, Saves
from specdec.memory.kind import rows_at

type Grouped = Float[Array, "batch rows key_heads channels"]
type Line = Float[Array, "batch line key_heads channels"]


def from_pages(recent: Array, sources: Array, x: Grouped) -> Line:
    """Lines that begin with what the pages `sources` hold."""
    before = recent.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jnp.concatenate([before.astype(x.dtype), x], axis=1)


def saved(recent: Array, line: Line, saves: Saves) -> Array:
    """Leaves in each page the last inputs up to its row. Of several runs', the last one's stay."""
    slots, places = saves.slots.ravel(), saves.rows[..., None] + 1 + jnp.arange(recent.shape[1])
    slots = jnp.where(jnp.triu(slots[:, None] == slots, 1).any(axis=1), -1, slots)
    new = rows_at(line, places.reshape(len(line), -1)).reshape(len(slots), *recent.shape[1:])
    return recent.at[slots].set(new.astype(recent.dtype), mode="drop", wrap_negative_indices=False)


def chained(recent: Array, x: Grouped, sources: Array, counts: Array, saves: Saves) -> Line:
    """As `from_pages`, where a run may go on from the one before, or from a page that one saved."""
    (runs, rows), behind = x.shape[:2], recent.shape[1]
    run, line = jnp.arange(runs), from_pages(recent, sources, x)
    firsts = run * (behind + rows)
    earlier = (run < run[:, None])[..., None]
    feeds = earlier & (saves.slots == sources[:, None, None]) & (saves.slots >= 0)
    ends = jnp.where(feeds, firsts[:, None] + saves.rows + 1, -1).max(axis=(1, 2))
    ends = jnp.where(sources == CARRIED, jnp.roll(firsts + counts, 1), ends)
    places = jnp.where(ends < 0, firsts, ends)[:, None] + jnp.arange(behind)
    for _ in range(behind - 1):  # A run of a few rows hands on inputs that it was handed itself.
        giver, place = jnp.divmod(places, behind + rows)
        places = jnp.where(place < behind, places[giver, jnp.minimum(place, behind - 1)], places)
    return jnp.concatenate([line.reshape(-1, *x.shape[2:])[places], x], axis=1)


def ancestors(ancestry: Bool[Array, "batch nodes nodes"], behind: int) -> list[Array]:
    """Where in its line each node's `behind` nearest ancestors are, the farthest first."""
    depths = ancestry.sum(axis=2) - 1

    def at(depth: Array) -> Array:
        node = (ancestry & (depths[:, None] == depth[..., None])).argmax(axis=2)
        return behind + jnp.where(depth < 0, depth, node)

    return [at(depths - steps) for steps in range(behind, 0, -1)]
