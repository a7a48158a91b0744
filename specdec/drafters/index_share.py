"""IndexShare: a sparse MTP layer selects its keys once a round, not once a draft.

The *index seed* is what draft-extend selected at a request's last accepted position. The round's
later steps attend to exactly those positions: to no drafted token, not even their own.

A seed is a row of the drafter's carry. So whatever selects, splits, merges or hands off requests
moves their seeds too, admission resets them, and each draft-extend replaces them. It holds
positions within the request, never slots, so it means the same in any pages and on any rank.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

type Seed = Int[Array, "batch k"]
"""-1 is an empty entry, and 0 a real position. A row of -1 is no seed."""


class Seeded(NamedTuple):
    """The carry of an MTP layer that shares its indices."""

    state: Float[Array, "batch hidden"]
    seed: Seed


def empty_seed(batch: int, k: int) -> Seed:
    """No seed, for each of `batch` requests.

    >>> empty_seed(1, 3).tolist()
    [[-1, -1, -1]]
    """
    return jnp.full((batch, k), -1, jnp.int32)


def valid_seed(seed: Seed, lengths: Int[Array, "batch"]) -> Bool[Array, "batch"]:
    """Whether each row names some position, and none but committed ones.

    >>> valid_seed(jnp.array([[0, -1], [-1, -1], [2, 5], [3, -2]]), jnp.full(4, 5)).tolist()
    [True, False, False, False]
    """
    in_range = (seed >= -1) & (seed < lengths[:, None])
    return in_range.all(axis=1) & (seed >= 0).any(axis=1)


def seed_or_else(
    seed: Seed,
    lengths: Int[Array, "batch"],
    select: Callable[[], Seed],
    live: Bool[Array, "batch"] | bool = True,
) -> tuple[Seed, Bool[Array, "batch"]]:
    """Each request's seed if that is valid, or else its row of `select()`; and which fell back.

    `select` runs only if a live request needs it. That is decided from the whole batch's global
    lengths, so all ranks take the same branch and meet in its collectives.

    >>> seed, fresh = jnp.array([[0, 2], [-1, -1]]), jnp.array([[1, 3], [1, 4]])
    >>> [x.tolist() for x in seed_or_else(seed, jnp.full(2, 5), lambda: fresh)]
    [[[0, 2], [1, 4]], [False, True]]
    """
    fell_back = live & ~valid_seed(seed, lengths)
    fresh = jax.lax.cond(fell_back.any(), select, lambda: seed)
    return jnp.where(fell_back[:, None], fresh, seed), fell_back


def select_seeds(seed: Seed, rows: Int[Array, "rows"]) -> Int[Array, "rows k"]:
    """The seeds of a filtered, reordered or padded batch. A row that there is not has no seed.

    >>> select_seeds(jnp.array([[0, 2], [1, 3]]), jnp.array([1, -1, 0, 2])).tolist()
    [[1, 3], [-1, -1], [0, 2], [-1, -1]]
    """
    return jnp.asarray(seed).at[rows].get(mode="fill", fill_value=-1, wrap_negative_indices=False)


def split_seeds(seed: Seed, sizes: Sequence[int]) -> list[Int[Array, "_ k"]]:
    """The seeds of consecutive parts of a batch.

    >>> [part.tolist() for part in split_seeds(jnp.array([[0], [1], [2]]), [1, 2])]
    [[[0]], [[1], [2]]]
    """
    return list(jax.lax.split(seed, sizes))


def merge_seeds(parts: Sequence[Seed | int], k: int) -> Seed:
    """The seeds of batches end to end. A batch that has none is given as its size.

    >>> merge_seeds([jnp.array([[0, 2]]), 1], k=2).tolist()
    [[0, 2], [-1, -1]]
    """
    return jnp.concatenate([empty_seed(x, k) if isinstance(x, int) else x for x in parts])
