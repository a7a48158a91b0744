"""Exact top-k on Hopper, one block a row.

The best k scores lie in the k groups of 8 consecutive scores that have the best maxima. So a block
reads its row once, for the maxima, and then selects twice: k groups, and k of their 8k scores.
Both sets are small enough to stay in registers.

A selection finds the k-th key by three histograms of 11 bits. Threads hold consecutive items, so a
running count over the threads then settles ties by position, and gives each winner its place.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import hopper, threads
from pallas_kernels.backends import Shaped
from pallas_kernels.hopper import Ref
from pallas_kernels.threads import WARP, WARPGROUP
from pallas_kernels.varying import varying_like

_WARPGROUPS = 8
_GROUP = 8
_DIGIT_BITS, _DIGITS = 11, 3
_BINS = 1 << _DIGIT_BITS
_SIGN = -(2**31)
# What the registers hold. Longer rows are cut into parts.
_MAX_K, _MAX_LENGTH = 2048, 2**17


def unsupported(scores: Shaped, k: int) -> str | None:
    """Why this kernel cannot serve these shapes, or None if it can."""
    return f"needs k of at most {_MAX_K}, not {k}" if k > _MAX_K else None


class _Counters(NamedTuple):
    """One selection's shared memory. All of it starts at 0, and is then only added to."""

    histograms: Ref  # For each digit, from the highest bin down.
    sums: Ref  # For each digit, and then for the winners: what precedes each warp.
    digits: Ref  # Each digit of the k-th key, and above it the room left for keys that share it.
    winners: Ref  # Their ids plus 1, which leaves 0 for an empty entry.


@functools.partial(jax.jit, static_argnames="k")
def top_k_positions(
    scores: Float[Array, "rows length"], limits: Int[Array, " rows"], *, k: int
) -> Int[Array, "rows k"]:
    """See `pallas_kernels.top_k_positions`."""
    rows, length = scores.shape
    if length > _MAX_LENGTH:
        return _in_parts(scores, limits, k)
    scores = jnp.pad(scores, ((0, 0), (0, -length % _GROUP)))
    block = _WARPGROUPS * WARPGROUP
    # An odd number of groups a thread, so that reading them back spreads over the memory banks.
    groups, picks = pl.cdiv(length, _GROUP * block) | 1, pl.cdiv(k, block)

    def kernel(
        scores: Ref,
        limits: Ref,
        out: Ref,
        *,
        maxima: Ref,
        of_groups: _Counters,
        of_scores: _Counters,
    ) -> None:
        row, thread = lax.axis_index("row"), _thread()
        limit = limits[row]
        for ref in (maxima, *of_groups, *of_scores):
            for start in range(0, ref.shape[0], block):
                threads.clear(ref, start + thread)
        threads.sync_block()

        @pl.when(limit > k * _GROUP)
        def _() -> None:
            for start in range(0, groups * block, block):
                best = functools.reduce(jnp.maximum, _load(scores.at[row], start + thread, limit))
                threads.add(maxima, start + thread, _key(best), best > -jnp.inf)
            threads.sync_block()
            ids = [thread * groups + i for i in range(groups)]
            keys = [threads.read(maxima, i) for i in ids]
            _select(keys, ids, k, of_groups)

        ids: list[Array] = []
        keys: list[Array] = []
        for place in (thread * picks + i for i in range(picks)):
            winner = threads.read(of_groups.winners, place) - 1
            group = jnp.where(limit > k * _GROUP, winner, place)
            ids += [group * _GROUP + i for i in range(_GROUP)]
            keys += map(_key, _load(scores.at[row], group, limit))
        _select(keys, ids, k, of_scores)

        for start in range(0, picks * block, block):
            first = start + lax.axis_index("warpgroup") * WARPGROUP
            out[row, pl.ds(first, WARPGROUP)] = threads.read(of_scores.winners, start + thread) - 1

    def counters(size: int) -> pl.MemoryRef:
        return threads.counters(pl.cdiv(size, block) * block)

    selection = _Counters(*map(counters, (_DIGITS * _BINS, (_DIGITS + 1) * WARP, _DIGITS, k)))
    positions = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((rows, picks * block), jnp.int32),
        scratch_types={
            "maxima": counters(groups * block),
            "of_groups": selection,
            "of_scores": selection,
        },
        grid=(rows,),
        grid_names=("row",),
        num_threads=_WARPGROUPS,
        thread_name="warpgroup",
        compiler_params=hopper.compiler_params(auto_barriers=False),
        kernel_name="top_k",
    )(scores, limits)
    return varying_like(positions[:, :k], scores, limits)


def _in_parts(scores: Array, limits: Array, k: int) -> Int[Array, "rows k"]:
    """The best of each part's best."""
    rows, length = scores.shape
    count = pl.cdiv(length, _MAX_LENGTH)
    size = pl.cdiv(length, count)
    starts = jnp.arange(count) * size
    parts = jnp.pad(scores, ((0, 0), (0, -length % count))).reshape(-1, size)
    best = top_k_positions(parts, jnp.clip(limits[:, None] - starts, 0, size).ravel(), k=k)
    values = jnp.where(best < 0, -jnp.inf, jnp.take_along_axis(parts, best, axis=1))
    kept = top_k_positions(values.reshape(rows, -1), jnp.full(rows, count * k), k=k)
    best = (best.reshape(rows, count, k) + starts[:, None]).reshape(rows, -1)
    return jnp.where(kept < 0, -1, jnp.take_along_axis(best, kept, axis=1))


def _thread() -> Int[Array, " threads"]:
    return lax.axis_index("warpgroup") * WARPGROUP + threads.ids()


def _load(row: Ref, group: Int[Array, " threads"], limit: Array) -> list[Float[Array, " threads"]]:
    """A group's scores, with -inf for NaN, past the limit, and throughout group -1."""
    # With the scalar as its first case, Mosaic would take this selection to be unsigned.
    room = jnp.where(group >= 0, limit - group * _GROUP, 0)
    start = jnp.where(room > 0, group * _GROUP, 0)
    values = [x for i in range(0, _GROUP, 4) for x in threads.load_four(row, start + i)]
    return [jnp.where((i < room) & (x > -jnp.inf), x, -jnp.inf) for i, x in enumerate(values)]


def _key(score: Float[Array, " threads"]) -> Int[Array, " threads"]:
    """Bits whose unsigned order is the scores': the same for both zeros, and 0 for -inf.

    Their type is signed all the same, because Mosaic ignores a bitcast between integer types.
    """
    bits = score.view(jnp.int32)
    return jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits) + 0x7F800000


def _select(keys: Sequence[Array], ids: Sequence[Array], k: int, counters: _Counters) -> None:
    """Leaves the ids of the block's `k` highest keys, in order, in `counters.winners`."""
    kth, room = _kth_highest(keys, k, counters)
    # Both counts share one word, and so one running sum.
    above, tied = 1, 1 << 16
    marks = [above * (key ^ _SIGN > kth ^ _SIGN) + tied * (key == kth) for key in keys]
    before = _preceding(sum(marks[1:], marks[0]), counters.sums, _DIGITS * WARP)
    for mark, item in zip(marks, ids, strict=True):
        ties = before >> 16
        wins = (mark == above) | ((mark == tied) & (ties < room))
        threads.add(counters.winners, (before & 0xFFFF) + jnp.minimum(ties, room), item + 1, wins)
        before += mark
    threads.sync_block()


def _kth_highest(
    keys: Sequence[Array], k: int, counters: _Counters
) -> tuple[Int[Array, " threads"], Int[Array, " threads"]]:
    """The k-th highest key, and how many of its equals are among the k. Both 0 if there is none."""
    share = _BINS // (_WARPGROUPS * WARPGROUP)
    bins = [_thread() * share + i for i in range(share)]
    prefix, room = threads.each(0), threads.each(k)
    for digit in range(_DIGITS):
        known, shift = 32 - digit * _DIGIT_BITS, max(32 - (digit + 1) * _DIGIT_BITS, 0)
        first, result = digit * _BINS, threads.each(digit)
        for key in keys:
            matches = (key ^ prefix) >> known == 0 if digit else key != 0
            value = (key >> shift) & (_BINS - 1)
            threads.add(counters.histograms, first + _BINS - 1 - value, 1, matches)
        threads.sync_block()

        counts = [threads.read(counters.histograms, first + i) for i in bins]
        higher = _preceding(sum(counts[1:], counts[0]), counters.sums, digit * WARP)
        for i, count in zip(bins, counts, strict=True):
            found = (higher < room) & (room <= higher + count)
            threads.add(counters.digits, result, (room - higher) * _BINS + _BINS - 1 - i, found)
            higher += count
        threads.sync_block()
        both = threads.read(counters.digits, result)
        prefix, room = prefix | (both & (_BINS - 1)) << shift, both >> _DIGIT_BITS
    return prefix, room


def _preceding(x: Int[Array, " threads"], sums: Ref, first: int) -> Array:
    """The sum of `x` over the block's earlier threads. Uses up 32 of `sums`, from `first`."""
    lane, warp, running = _thread() & (WARP - 1), _thread() >> 5, x
    for distance in (1, 2, 4, 8, 16):
        running += jnp.where(lane >= distance, threads.shuffle(running, lane - distance), 0)
    threads.add(sums, first + lane, threads.shuffle(running, threads.each(WARP - 1)), lane > warp)
    threads.sync_block()
    return threads.read(sums, first + warp) + running - x
