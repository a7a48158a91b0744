"""Sparse attention's choice of keys, over a cache that is split by position."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import Implementation, top_k_positions
from pallas_kernels.backends import target_device
from specdec.parallel.layout import Layout
from specdec.parallel.lengths import global_position, local_slot, owner

type Candidates = tuple[Int[Array, "batch rows _"], Float[Array, "batch rows _"]]
"""Positions and their scores. An empty entry is -1, and scores -inf."""

_MANY_ROWS = 32
"""From here on, as in prefill, it is worth a second collective for the ranks to share the rows."""

_MOST_SPREAD = 2**25
"""A GPU spreads candidates over this many places in less time than it sorts a few rows of them."""


def best_across_ranks(
    scores: Float[Array, "batch rows slots"],
    limits: Int[Array, "batch rows"],
    k: int,
    layout: Layout,
) -> Candidates:
    """The exact top `k` of all ranks' slots, the same on every rank. Call it under `shard_map`.

    Each rank offers a full `k`, since it may hold every winner.
    """
    slots = top_k_positions(scores, k, limits=limits, implementation=layout.other_kernels)
    capacity = scores.shape[2] * layout.size("cp")
    scores = _take(scores, slots, -jnp.inf)
    if not layout.axis("cp"):
        return slots, scores
    positions = global_position(
        slots, layout.size("cp"), jax.lax.axis_index("cp"), layout.interleave
    )
    best = partial(_best_offered, k=k, capacity=capacity, implementation=layout.other_kernels)
    offer, rows = (positions, scores), scores.shape[1]
    if rows < _MANY_ROWS or rows % layout.size("cp"):
        return best(jax.lax.all_gather(offer, "cp", axis=2, tiled=True))
    own_rows = best(jax.lax.all_to_all(offer, "cp", 1, 2, tiled=True))
    return jax.lax.all_gather(own_rows, "cp", axis=1, tiled=True)


def _best_offered(
    offered: Candidates, *, k: int, capacity: int, implementation: Implementation | None
) -> Candidates:
    """Puts them in order of position, so that a tie goes to the lower one, whatever its rank."""
    positions, scores = offered
    shape = *positions.shape[:2], capacity
    if target_device().platform != "gpu" or math.prod(shape) > _MOST_SPREAD:
        positions, scores = jax.lax.sort(offered, num_keys=1)
        return best_of((positions, scores), k, implementation)
    places, empty = jnp.where(positions < 0, capacity, positions), jnp.full(shape, -jnp.inf)
    spread = jnp.put_along_axis(empty, places, scores, axis=2, inplace=False, mode="drop")
    kept = top_k_positions(spread, k, implementation=implementation)
    return kept, _take(spread, kept, -jnp.inf)


def best_of(candidates: Candidates, k: int, implementation: Implementation | None) -> Candidates:
    """The top `k` of candidates that are in order of position."""
    positions, scores = candidates
    kept = top_k_positions(scores, k, implementation=implementation)
    return _take(positions, kept, -1), _take(scores, kept, -jnp.inf)


def own_slots(chosen: Int[Array, "batch rows k"], layout: Layout) -> Int[Array, "batch rows k"]:
    """This rank's slots for the chosen positions that it holds. Call it under `shard_map`."""
    if not layout.axis("cp"):
        return chosen
    dealing = layout.size("cp"), layout.interleave
    mine = (chosen >= 0) & (owner(chosen, *dealing) == jax.lax.axis_index("cp"))
    # Moved to the front, so that attention stops after this rank's share of the work.
    places = jnp.where(mine, jnp.cumsum(mine, axis=2) - 1, chosen.shape[2])
    empty, slots = jnp.full_like(chosen, -1), local_slot(chosen, *dealing)
    return jnp.put_along_axis(empty, places, slots, axis=2, inplace=False, mode="drop")


def _take(x: Array, indices: Array, empty: float) -> Array:
    return jnp.where(indices < 0, empty, jnp.take_along_axis(x, indices, axis=2, mode="clip"))
