"""Attention for a tree of drafts.

Siblings share a position, so they cannot share the paged cache. Their entries wait beside the
pools, and only the accepted path is ever written: there is nothing to move or to roll back.
"""

from functools import partial
from typing import Self

import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from pallas_kernels import merge
from specdec.cache import Cache, PagedView
from specdec.models.view import Chosen, DenseView, Entries, Pool, Pools, masked_attention
from specdec.parallel.attention import Attended
from specdec.parallel.layout import Layout
from specdec.parallel.sparse import best_of

_STAGED = "staged_"


def _staged(pool: Pool) -> Pool:
    return {n.removeprefix(_STAGED): x for n, x in pool.items() if n.startswith(_STAGED)}


def without_staged(pools: Pools) -> Pools:
    return tuple({n: x for n, x in pool.items() if not n.startswith(_STAGED)} for pool in pools)


def write_path(pools: Pools, path: Int[Array, "batch slots"], view: PagedView) -> Pools:
    """Writes the staged entries on `path` to the places that `view` gives them."""
    batch = jnp.arange(len(path))[:, None]
    return without_staged(
        tuple(view.write(p, {n: x[batch, path] for n, x in _staged(p).items()}) for p in pools)
    )


class TreeView(struct.PyTreeNode):
    """A pass whose rows see the whole cache, and their ancestors among the staged entries."""

    cached: PagedView
    staged: DenseView

    @classmethod
    def over(
        cls,
        cache: Cache,
        lengths: Int[Array, "batch"],
        live: Bool[Array, "batch"],
        ancestry: Bool[Array, "batch nodes nodes"],
        rows: int,
    ) -> Self:
        """A pass over the last `rows` of the nodes; the others are staged already.

        `ancestry[b, i, j]` says that node j is node i or above it. A root is at `lengths`.
        """
        depths = ancestry.sum(axis=-1) - 1
        counts = jnp.where(live, ancestry.shape[1], 0)
        cached = cache.view(lengths, counts, depths[:, -rows:], key_ends=lengths)
        return cls(
            cached, DenseView(cached.positions, lengths[:, None] + depths, ancestry[:, -rows:])
        )

    @property
    def positions(self) -> Int[Array, "batch rows"]:
        return self.cached.positions

    @property
    def layout(self) -> Layout:
        return self.cached.layout

    def write(self, pool: Pool, entries: Entries) -> Pool:
        return self.staged.write(pool, {_STAGED + name: new for name, new in entries.items()})

    def gqa(self, q: Array, pool: Pool, scale: float, window: int | None) -> Array:
        near, mask = _staged(pool), self.staged.within(window)
        return _merged(
            self.cached.gqa_with_lse(q, pool, scale, window),
            masked_attention(q, near["keys"], near["values"], mask, scale),
        )

    def mla(self, q: Array, pool: Pool, scale: float, rank: int) -> Array:
        near = _staged(pool)["latents"]
        return _merged(
            self.cached.mla_with_lse(q, pool, scale, rank),
            masked_attention(q, near, near[..., :rank], self.staged.mask, scale),
        )

    def choose(self, q: Array, weights: Array, pool: Pool, k: int) -> Chosen:
        # A row has one ancestor at each depth, so to that row a position names one node.
        positions, scores = self.cached.choose_with_scores(q, weights, pool, k)
        near = self.staged.index_scores(q, weights, _staged(pool))
        nodes = jnp.broadcast_to(self.staged.key_positions[:, None], near.shape)
        candidates = jnp.concatenate([positions, nodes], 2), jnp.concatenate([scores, near], 2)
        best = partial(best_of, k=k, implementation=self.layout.other_kernels)
        return self.layout.shard_map(best, P("dp"), P("dp"))(candidates)[0]

    def sparse_mla(self, q: Array, pool: Pool, chosen: Chosen, scale: float, rank: int) -> Array:
        near = _staged(pool)["latents"]
        return _merged(
            self.cached.sparse_mla_with_lse(q, pool, chosen, scale, rank),
            masked_attention(q, near, near[..., :rank], self.staged.among(chosen), scale),
        )


def _merged(far: Attended, near: Attended) -> Array:
    return merge(jnp.stack([far[0], near[0]]), jnp.stack([far[1], near[1]]))[0]
