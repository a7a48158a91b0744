"""Checks a kernel against its reference, on a kind of card that it has never run on."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from pallas_kernels.backends import Shaped, compute_capability, present_card
from pallas_kernels.hopper import TILE

_PROVEN = {(9, 0)}
_TOLERANCE = 2e-2  # Several times what rounding to bfloat16 explains.

type Attend = Callable[..., tuple[jax.Array, jax.Array]]


def objection(
    kernel: Attend, reference: Attend, q: Shaped, pool: Shaped, pools: int, **options: int
) -> str | None:
    """How the kernel failed here, if it did. It is tried once for these heads and dtypes."""
    card = present_card()
    if card is None or compute_capability() in _PROVEN:
        return None
    heads, slots = (q.shape[2:], q.dtype), (pool.shape[2], pool.dtype, pools)
    failure = _failure(kernel, reference, card, heads, slots, **options)
    return failure and f"failed its check on this {card.device_kind}: {failure}"


@functools.cache
def _failure(*args: Any, **options: Any) -> str | None:
    # The caller is being traced, perhaps on a mesh. Another thread knows nothing of that.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_compare, *args, **options).exception()
    return None if error is None else f"{type(error).__name__}: {error}".splitlines()[0]


def _compare(
    kernel: Attend, reference: Attend, card: Any, heads: Any, slots: Any, **options: int
) -> None:
    """One request is split and the other is not, and both end within a page."""
    rng, ((shape, dtype), (slot_width, cache, pools)) = np.random.default_rng(0), (heads, slots)
    limits = np.array([[1000, 1001], [70, 71]], np.int32)
    arguments = (
        rng.standard_normal((*limits.shape, *shape)).astype(dtype),
        *rng.standard_normal((pools, 16, TILE, slot_width), np.float32).astype(cache),
        rng.integers(16, size=(2, 1024), dtype=np.int32),
        limits,
        limits // 8,
    )
    with jax.default_device(card):
        results = [f(*arguments, scale=shape[1] ** -0.5, **options) for f in (kernel, reference)]
    for actual, expected in zip(*results, strict=True):
        actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        if not error < _TOLERANCE:
            raise ArithmeticError(f"a relative error of {error:.2g}")
