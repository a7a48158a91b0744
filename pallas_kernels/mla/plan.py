"""Divides a batch's pages evenly between the multiprocessors, whatever the requests' lengths.

An *item* is a request, or one group of its row tiles. The items' pages are laid end to end and cut
into equal *shares*. The piece of an item that falls in a share is a *segment*. An item in one
segment goes straight to the output; the segments of any other are *parts*, merged afterwards.

The plan depends only on the limits, so XLA computes it once for all the layers of a pass.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

# What starting an item costs (loading its queries, refilling the pipeline), in pages.
_ITEM_COST = 2
# Shares may grow by up to this many pages if then none holds pieces of two items.
_SLACK = 3


class Plan(NamedTuple):
    """Positions count pages along the line of all items."""

    begins: Int[Array, " items"]
    key_ends: Int[Array, " items"]
    quota: Int[Array, " 1"]
    first_items: Int[Array, " shares"]
    stop_items: Int[Array, " shares"]


def page_count(key_end: Array, page_size: int) -> Array:
    """An item without keys still takes a page's turn, in which its zeros are written."""
    return jnp.maximum((key_end + page_size - 1) // page_size, 1)


def make_plan(key_ends: Int[Array, " items"], page_size: int, shares: int) -> Plan:
    """Share `s` has positions `s * quota` to `(s + 1) * quota`, which meet the items it names."""
    pages = page_count(key_ends, page_size)
    # Packed tightly, items are cut wherever a share ends. Aligned, each begins a share of its own.
    packed = (pages.sum(keepdims=True) + _ITEM_COST * (len(pages) - 1) + shares - 1) // shares
    quotas = jnp.maximum(packed + jnp.arange(-_ITEM_COST, _SLACK + 1), 1)
    fits = lax.div(pages + quotas[:, None] - 1, quotas[:, None]).sum(axis=1) <= shares
    aligned = fits.any()
    quota = jnp.where(aligned, jnp.where(fits, quotas, quotas[-1]).min(), packed)
    costs = jnp.where(aligned, lax.div(pages + quota - 1, quota) * quota, pages + _ITEM_COST)
    begins = jnp.cumsum(costs) - costs
    cuts = jnp.arange(shares)[:, None] * quota
    first_items = (begins + pages <= cuts).sum(axis=1, dtype=jnp.int32)
    stop_items = (begins < cuts + quota).sum(axis=1, dtype=jnp.int32)
    return Plan(begins, key_ends, quota, first_items, stop_items)


def part_slot(share: Array, first_share: Array) -> Array:
    """Where a share keeps its part of an item that begins in `first_share`.

    A share has at most two parts: of an item that it carries on, and of one that it begins.
    """
    return 2 * share + 1 - jnp.minimum(share - first_share, 1)
