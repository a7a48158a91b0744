"""Where a global position lives under context parallelism.

Positions are dealt to the ranks in turn, `interleave` at a time. Only global lengths are ever
stored: when one moves, only the owner's share moves, so a local length cannot be updated.
"""

from numbers import Integral

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from specdec.errors import SpecdecError


def local_seq_lens(
    seq_lens: ArrayLike, cp_size: int, cp_rank: ArrayLike, interleave: int = 1
) -> Int[Array, "..."]:
    """How many of the first `seq_lens` positions a rank holds.

    `seq_lens` and `cp_rank` may be traced, and broadcast against each other.

    >>> [int(local_seq_lens(10, 4, rank, 2)) for rank in range(4)]
    [4, 2, 2, 2]
    """
    _check(cp_size, interleave)
    if isinstance(cp_rank, Integral) and not 0 <= int(cp_rank) < cp_size:
        raise SpecdecError(f"cp_rank must be from 0 to {cp_size - 1}, got {cp_rank}")
    lengths, rank = _signed(seq_lens), _signed(cp_rank)
    if cp_size == 1:
        return lengths + jnp.zeros_like(rank, lengths.dtype)
    laps, rest = jnp.divmod(lengths, cp_size * interleave)
    return laps * interleave + jnp.clip(rest - rank * interleave, 0, interleave)


def owner(positions: ArrayLike, cp_size: int, interleave: int = 1) -> Int[Array, "..."]:
    """The rank that holds each position.

    >>> owner(jnp.arange(6), 2, 2).tolist()
    [0, 0, 1, 1, 0, 0]
    """
    _check(cp_size, interleave)
    return _signed(positions) // interleave % cp_size


def local_slot(positions: ArrayLike, cp_size: int, interleave: int = 1) -> Int[Array, "..."]:
    """Each position's index among those that its owner holds.

    >>> local_slot(jnp.arange(6), 2, 2).tolist()
    [0, 1, 0, 1, 2, 3]
    """
    return local_seq_lens(positions, cp_size, owner(positions, cp_size, interleave), interleave)


def global_position(
    slots: ArrayLike, cp_size: int, cp_rank: ArrayLike, interleave: int = 1
) -> Int[Array, "..."]:
    """The position in each of a rank's slots: the inverse of `local_slot`.

    >>> global_position(jnp.arange(4), 2, 1, 2).tolist()
    [2, 3, 6, 7]
    """
    _check(cp_size, interleave)
    laps, rest = jnp.divmod(_signed(slots), interleave)
    return (laps * cp_size + cp_rank) * interleave + rest


def _check(cp_size: int, interleave: int) -> None:
    if cp_size < 1 or interleave < 1:
        raise SpecdecError(f"cp_size and interleave must be positive, got {cp_size}, {interleave}")


def _signed(x: ArrayLike) -> Int[Array, "..."]:
    """Unsigned or narrow integers would wrap around."""
    x = jnp.asarray(x)
    return x.astype(jnp.int32) if jnp.issubdtype(x.dtype, jnp.integer) else x
