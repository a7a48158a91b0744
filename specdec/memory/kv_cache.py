"""A model's paged cache. It stores no lengths: each pass derives all that it needs from them."""

from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from specdec.memory.dense import DenseView
from specdec.memory.kind import Caches, LayerCache, Memory, Retention, rows_at
from specdec.memory.paged import PagedView, PageTables
from specdec.memory.staged import ChainView, TreeView
from specdec.parallel.layout import Layout


class KVCache(struct.PyTreeNode):
    """Each layer's pages, and which of them each request has."""

    layers: Caches
    page_tables: PageTables
    layout: Layout = struct.field(pytree_node=False)

    @classmethod
    def allocate(
        cls,
        memories: Sequence[Memory],
        pages: Callable[[Retention], int],
        layout: Layout,
        dtype: DTypeLike,
    ) -> Self:
        """Empty layers, with `pages(retention)` for each data-parallel shard, and no tables."""

        def layer(memory: Memory) -> LayerCache:
            count = layout.size("dp") * pages(memory.retention)
            stored = {
                name: jnp.zeros((count, *shape), kind, device=layout.sharding(spec))
                for name, (shape, kind, spec) in memory.pages(layout, dtype).items()
            }
            return LayerCache(memory, stored)

        return cls(tuple(map(layer, memories)), {}, layout)

    def dealt(self, batch: int, width: int) -> Self:
        """With tables of `width` that give each of `batch` requests an equal run of the pages.

        They follow from the shapes alone, so they are right for any split of the batch. A run that
        is shorter than a table, as a window's is, is used round and round.
        """
        rows = np.arange(batch)[:, None] % (batch // self.layout.size("dp"))
        runs = {
            layer.memory.retention: len(pages) // batch
            for layer in self.layers
            for pages in layer.stored.values()
        }
        tables = {r: rows * run + np.arange(width) % run for r, run in runs.items()}
        return self.replace(page_tables=jax.tree.map(jnp.int32, tables))

    def placed(self) -> Self:
        """Sharded as it was allocated."""

        def layer(cache: LayerCache) -> LayerCache:
            pages, place = cache.memory.pages(self.layout, jnp.float32), self.layout.constrain
            return cache.storing({n: place(x, pages[n].spec) for n, x in cache.stored.items()})

        return self.replace(layers=tuple(map(layer, self.layers)))

    def view(
        self,
        starts: Int[Array, "batch"],
        counts: Int[Array, "batch"],
        offsets: Int[Array, "*#batch rows"],
        key_ends: Int[Array, "batch"] | None = None,
        shared_below: Int[Array, "batch"] | None = None,
    ) -> PagedView:
        """A pass whose rows all stay; see `PagedView.of`."""
        known = starts, counts, offsets, key_ends, shared_below
        return PagedView.of(self.page_tables, self.layout, *known)

    def chain(
        self, lengths: Int[Array, "batch"], counts: Int[Array, "batch"], rows: int
    ) -> ChainView:
        """A pass that stages consecutive rows, of which `counts` are real."""
        return ChainView.of(self.page_tables, self.layout, lengths, counts, jnp.arange(rows))

    def tree(
        self,
        lengths: Int[Array, "batch"],
        live: Bool[Array, "batch"],
        ancestry: Bool[Array, "batch nodes nodes"],
        rows: int,
    ) -> TreeView:
        """A pass that stages the last `rows` nodes, after the others. A root is at `lengths`."""
        depths, counts = ancestry.sum(axis=-1) - 1, jnp.where(live, ancestry.shape[1], 0)
        cached = self.view(lengths, counts, depths[:, -rows:], key_ends=lengths)
        near = DenseView(cached.positions, lengths[:, None] + depths, ancestry[:, -rows:])
        return TreeView(cached, near, ancestry)

    def commit(
        self,
        staged: Caches,
        lengths: Int[Array, "batch"],
        path: Int[Array, "batch slots"],
        counts: Int[Array, "batch"],
    ) -> Self:
        """Keeps, of the rows that a pass staged, the first `counts` on `path`."""
        if not any(layer.staged for layer in staged):
            return self.replace(layers=staged)
        view = self.view(lengths, counts, jnp.arange(path.shape[1]))

        def settled(layer: LayerCache) -> LayerCache:
            kept = jax.tree.map(lambda x: rows_at(x, path), layer.staged)
            return layer.memory.commit(view, layer.replace(staged={}), kept) if kept else layer

        return self.replace(layers=tuple(map(settled, staged)))

    def discard(self, guessed: Caches) -> Caches:
        """The layers, with nothing left of a drafter's passes over its own guesses."""
        pairs = zip(self.layers, guessed, strict=True)
        return tuple(old.memory.discard(old, new) for old, new in pairs)
