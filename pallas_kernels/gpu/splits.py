"""Divides a batch's keys between the blocks of a kernel.

A request's rows (queries × heads) go in tiles, and each tile is a *lane*. Within a lane, several
blocks may *split* the request's keys. Each then leaves a *part* in a *slot*, to be merged.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from pallas_kernels import hopper
from pallas_kernels.hopper import TILE

_FEWEST_PAGES = 2  # A shorter split costs more to merge than it saves.
_FEW_SPLITS = 16  # The largest cluster.
MOST_SPLITS = 128  # As many parts as a merge can load at once.
# While no block can be left with more pages than this, a plan has too little to win.
_MOST_UNPLANNED_PAGES = 32


class Split(NamedTuple):
    """The `nth` of a request's splits, of which it has `total`."""

    request: Array
    nth: Array
    total: Array | int
    slot: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Even:
    """Every request has `count` splits, whatever its length."""

    batch: int
    lanes: int
    count: int

    @property
    def blocks(self) -> int:
        return self.batch * self.lanes * self.count

    @property
    def slots(self) -> int:
        return self.batch * self.count if self.count > 1 else 0

    @property
    def candidates(self) -> int:
        return self.batch

    def locate(self, block: Array) -> tuple[Split, Array]:
        """A block's split and lane. A tile's splits are neighbours, and so can form a cluster."""
        tile, index = hopper.divide(block, self.count)
        request, lane = hopper.divide(tile, self.lanes)
        return Split(request, index, self.count, request * self.count + index), lane

    def first_split(self, candidate: Array) -> Split:
        return Split(candidate, 0 * candidate, self.count, candidate * self.count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Planned:
    """Requests have splits in proportion to their lengths.

    The plan depends only on the bounds, so XLA computes it once for all the layers of a pass.

    Attributes:
        splits: The fields of each `Split`. Those left over at the end have the request -1.
        firsts: The same for the first split of each request that has several.
    """

    splits: Int[Array, "4 splits"]
    firsts: Int[Array, "4 candidates"]
    lanes: int = dataclasses.field(metadata={"static": True})
    slots: int = dataclasses.field(metadata={"static": True})

    @property
    def blocks(self) -> int:
        return self.splits.shape[1] * self.lanes

    @property
    def candidates(self) -> int:
        """How many requests may have several splits."""
        return self.firsts.shape[1]

    def locate(self, block: Array) -> tuple[Split, Array]:
        """A block's split and lane. Lanes are neighbours, and so share pages in the L2 cache."""
        n, lane = hopper.divide(block, self.lanes)
        # A first split knows its request, and so need not wait for the plan to read its bounds.
        batch = self.splits.shape[1] - self.slots + 1
        # Under shard_map in JAX 0.11, a bare load has a type of its own, which arithmetic drops.
        request = lax.cond(n < batch, lambda: n, lambda: self.splits[0, n] + 0)
        return Split(request, *(self.splits[field, n] for field in (1, 2, 3))), lane

    def first_split(self, candidate: Array) -> Split:
        return Split(*(self.firsts[field, candidate] for field in range(4)))


type Division = Even | Planned


def divide_keys(
    starts: Int[Array, "batch queries"] | None,
    limits: Int[Array, "batch queries"],
    *,
    max_pages: int,
    lanes: int,
    blocks: int,
) -> Division:
    """The division for a kernel of which that many `blocks` keep the card busy."""
    batch = len(limits)

    def even(most: int) -> Even:
        most = min(most, blocks // (batch * lanes), max_pages // _FEWEST_PAGES)
        return Even(batch, lanes, 1 << max(most, 1).bit_length() - 1)

    if max_pages <= _MOST_UNPLANNED_PAGES * even(_FEW_SPLITS).count:
        return even(_FEW_SPLITS)
    if batch == 1:
        return even(MOST_SPLITS)
    # A batch that fills the card unsplit needs only its unusually long requests split.
    slots = min(max(blocks // lanes, 5 * batch // 4), 4 * blocks // lanes)
    if slots < 2:
        return even(1)
    begins, ends = spans(starts, limits, max_pages * TILE)
    return make_plan(jnp.maximum(lax.div(ends + TILE - 1, TILE) - begins // TILE, 0), lanes, slots)


def spans(starts: Array | None, limits: Array, capacity: int) -> tuple[Array, Array]:
    """Where the keys that any of the last axis's queries sees begin and end."""
    limits = jnp.minimum(limits, capacity)
    starts = jnp.zeros_like(limits) if starts is None else jnp.maximum(starts, 0)
    live = starts < limits
    return jnp.where(live, starts, capacity).min(axis=-1), jnp.where(live, limits, 0).max(axis=-1)


def make_plan(pages: Int[Array, " batch"], lanes: int, slots: int) -> Planned:
    """Every request's first split comes first, so that no idle block delays a busy one."""
    batch = len(pages)
    shares = lax.div(pages * slots, jnp.maximum(pages.sum(), 1))
    counts = jnp.maximum(jnp.minimum(shares, lax.div(pages, _FEWEST_PAGES)), 1)
    further, several = counts - 1, (counts > 1).astype(jnp.int32)
    further_before, several_before = (jnp.cumsum(x) - x for x in (further, several))
    requests = jnp.arange(batch, dtype=jnp.int32)
    firsts = jnp.stack([requests, 0 * requests, counts, further_before + several_before])

    def repeat(times: Array, before: Array, length: int) -> tuple[Array, Array]:
        """Each request's first split `times` times, then zeros; and which repetition each is."""
        nth = jnp.arange(length, dtype=jnp.int32)[:, None] - before
        own = (nth >= 0) & (nth < times)
        return (firsts[:, None] * own).sum(axis=2), (nth * own).sum(axis=1)

    (request, _, count, slot), nth = repeat(further, further_before, slots - 1)
    others = jnp.stack([jnp.where(count > 0, request, -1), nth + 1, count, slot + nth + 1])
    candidates, _ = repeat(several, several_before, min(batch, slots // 2))
    return Planned(jnp.concatenate([firsts, others], axis=1), candidates, lanes, slots)
