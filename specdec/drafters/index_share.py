"""IndexShare: a sparse MTP layer chooses its keys once a round, not once a draft.

The *seed* is the choice that draft-extend made at a request's last accepted position. The round's
later steps attend to exactly those positions: to no drafted token, not even their own.

A seed is a row of the drafter's carry. So whatever selects, splits, merges or hands off requests
moves their seeds too, admission resets them, and each draft-extend replaces them. It holds
positions within the request, never slots, so it means the same in any pages and on any rank.
"""

from collections.abc import Callable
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


def no_seed(batch: int, k: int) -> Seed:
    return jnp.full((batch, k), -1, jnp.int32)


def is_valid(seed: Seed, lengths: Int[Array, "batch"]) -> Bool[Array, "batch"]:
    """Whether each row names some position, and none but committed ones.

    >>> is_valid(jnp.array([[0, -1], [-1, -1], [2, 5], [3, -2]]), jnp.full(4, 5)).tolist()
    [True, False, False, False]
    """
    in_range = (seed >= -1) & (seed < lengths[:, None])
    return in_range.all(axis=1) & (seed >= 0).any(axis=1)


def or_else(
    seed: Seed,
    lengths: Int[Array, "batch"],
    live: Bool[Array, "batch"] | bool,
    choose: Callable[[], Seed],
) -> Seed:
    """Each request's seed if that is valid, or else its row of `choose()`.

    `choose` runs only if a live request needs it. That is decided from the whole batch's global
    lengths, so all ranks take the same branch and meet in its collectives.
    """
    valid = is_valid(seed, lengths)
    fresh = jax.lax.cond((live & ~valid).any(), choose, lambda: no_seed(*seed.shape))
    return jnp.where(valid[:, None], seed, fresh)
