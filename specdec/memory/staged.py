"""Passes over drafts. They stage what they would remember, and a verdict commits what it keeps.

A chain's entries are staged in their own pages, beyond the length, so that keeping them only moves
the length. In a tree siblings share a position, so their entries wait beside the pages, as a
recurrent layer's inputs always do. Nothing is ever moved or rolled back.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Int

from pallas_kernels import merge
from specdec.memory import fp8
from specdec.memory.dense import DenseView, masked_attention
from specdec.memory.kind import LayerCache
from specdec.memory.overflow import safe_to_store
from specdec.memory.paged import PagedView
from specdec.memory.view import Entries, Selection, with_sinks
from specdec.parallel.attention import Attended
from specdec.parallel.layout import Layout
from specdec.parallel.sparse import best_of


class ChainView(PagedView):
    """A pass whose rows each follow the one before."""

    def recur(self, cache: LayerCache, inputs: Any) -> tuple[Any, LayerCache]:
        batch, rows = self.positions.shape
        ancestry = jnp.broadcast_to(jnp.tri(rows, dtype=bool), (batch, rows, rows))
        return cache.recurrence.stage(self, cache, inputs, ancestry)


class TreeView(struct.PyTreeNode):
    """A pass over a tree's newest nodes. Each sees the whole cache, and its staged ancestors.

    Attributes:
        near: Which of all the nodes each row sees.
        ancestry: `[b, i, j]` says that node j is node i or above it.
    """

    cached: PagedView
    near: DenseView
    ancestry: Bool[Array, "batch nodes nodes"]

    @property
    def positions(self) -> Int[Array, "batch rows"]:
        return self.cached.positions

    @property
    def layout(self) -> Layout:
        return self.cached.layout

    def write(self, cache: LayerCache, entries: Entries) -> LayerCache:
        entries = fp8.rounded(entries) if self.layout.cache_dtype else entries
        return cache.staging(safe_to_store(entries))

    def gqa(
        self,
        q: Array,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        mask = self.near.within(cache.window(window))
        attended = _merged(
            self.cached.gqa_with_lse(q, cache, scale, window),
            masked_attention(q, cache.staged["keys"], cache.staged["values"], mask, scale),
        )
        return with_sinks(attended, sinks)

    def mla(self, q: Array, cache: LayerCache, scale: float, rank: int) -> Array:
        near = cache.staged["latents"]
        return _merged(
            self.cached.mla_with_lse(q, cache, scale, rank),
            masked_attention(q, near, near[..., :rank], self.near.mask, scale),
        )[0]

    def select(self, q: Array, weights: Array, cache: LayerCache, k: int) -> Selection:
        # A row has one ancestor at each depth, so to that row a position names one node.
        positions, scores = self.cached.select_with_scores(q, weights, cache, k)
        near = self.near.index_scores(q, weights, cache.staged["index_keys"])
        nodes = jnp.broadcast_to(self.near.key_positions[:, None], near.shape)
        candidates = jnp.concatenate([positions, nodes], 2), jnp.concatenate([scores, near], 2)
        best = partial(best_of, k=k, implementation=self.layout.other_kernels)
        return self.layout.shard_map(best, P("dp"), P("dp"))(candidates)[0]

    def sparse_mla(
        self, q: Array, cache: LayerCache, selection: Selection, scale: float, rank: int
    ) -> Array:
        near = cache.staged["latents"]
        return _merged(
            self.cached.sparse_mla_with_lse(q, cache, selection, scale, rank),
            masked_attention(q, near, near[..., :rank], self.near.among(selection), scale),
        )[0]

    def recur(self, cache: LayerCache, inputs: Any) -> tuple[Any, LayerCache]:
        return cache.recurrence.stage(self.cached, cache, inputs, self.ancestry)


def _merged(far: Attended, near: Attended) -> Attended:
    return merge(jnp.stack([far[0], near[0]]), jnp.stack([far[1], near[1]]))
