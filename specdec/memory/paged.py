"""A pass over the paged cache, and the one function that derives its metadata."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from pallas_kernels import paged_gqa, paged_index_scores, paged_mla, sparse_mla
from specdec.memory import fp8
from specdec.memory.kind import LayerCache, Retention
from specdec.memory.overflow import overflows_first, safe_to_store
from specdec.memory.view import Entries, Selection, with_sinks
from specdec.parallel.attention import Attended, attend_across_ranks, attend_with_own_heads
from specdec.parallel.layout import Layout
from specdec.parallel.lengths import local_seq_lens, local_slot, owner
from specdec.parallel.sparse import Candidates, best_across_ranks, own_slots

NOWHERE = 2**31 - 1
"""An index that is dropped by writes. -1 would not be: it is the last slot."""

type PageTables = dict[Retention, Int[Array, "batch max_pages"]]
"""Each request's page ids, -1 where it has none. They count within its data-parallel shard."""

type _Operand = tuple[Any, P]

_BY_RANK = P("cp", "dp")


def pages_spec(layout: Layout, heads: int) -> P:
    """Entries are `[pages, tokens a page, heads * width]`, with one mesh axis on each of these."""
    return P("dp", "cp", layout.axis("tp", dividing=heads))


class PagedView(struct.PyTreeNode):
    """The metadata of one pass over a paged cache.

    Attributes:
        starts: Each request's global length before the pass.
        counts: Its real rows.
        positions: The global position of each row.
        pages: Where each rank writes each row: `NOWHERE` unless the rank owns it and it is real.
        offsets: The place within that page.
        key_limits: How many of each rank's keys each row sees; 0 for padding.
        window_ends: The position from which each row's sliding window reaches back, if not its own.
    """

    starts: Int[Array, "batch"]
    counts: Int[Array, "batch"]
    positions: Int[Array, "batch rows"]
    pages: dict[Retention, Int[Array, "ranks batch rows"]]
    offsets: Int[Array, "batch rows"]
    key_limits: Int[Array, "ranks batch rows"]
    page_tables: PageTables
    layout: Layout = struct.field(pytree_node=False)
    window_ends: Int[Array, "batch rows"] | None = None

    @classmethod
    def of(
        cls,
        tables: PageTables,
        layout: Layout,
        starts: Int[Array, "batch"],
        counts: Int[Array, "batch"],
        offsets: Int[Array, "*#batch rows"],
        key_ends: Int[Array, "batch"] | None = None,
        shared_below: Int[Array, "batch"] | None = None,
    ) -> Self:
        """Builds it for every rank, from global lengths alone.

        Args:
            offsets: How far past `starts` each row is. From `counts` on, it is padding.
            key_ends: The global length that all rows see. By default each sees up to itself.
            shared_below: Rows before this position write nothing: others may share their pages.
        """
        ranks, interleave = layout.size("cp"), layout.interleave
        positions, real = starts[:, None] + offsets, offsets < counts[:, None]
        ends = positions + 1 if key_ends is None else key_ends[:, None]
        index, within = _divmod(local_slot(positions, ranks, interleave), layout.page_size)
        writes = real if shared_below is None else real & (positions >= shared_below[:, None])
        if ranks > 1:
            writes &= owner(positions, ranks, interleave) == jnp.arange(ranks)[:, None, None]

        def written(table: Array) -> Array:
            pages = jnp.take_along_axis(table, index, axis=1, mode="fill", fill_value=-1)
            return jnp.where(writes & (pages >= 0), pages, NOWHERE).reshape(ranks, *pages.shape)

        pages = {retention: written(table) for retention, table in tables.items()}
        limits = _on_each_rank(jnp.where(real, ends, 0), layout)
        return cls(starts, counts, positions, pages, within, limits, tables, layout)

    @property
    def ends(self) -> Int[Array, "batch"]:
        """Each request's global length after the pass."""
        return self.starts + self.counts

    def write(self, cache: LayerCache, entries: Entries) -> LayerCache:
        entries = fp8.saturated(entries) if self.layout.cache_dtype else entries
        return self.store(cache, safe_to_store(entries))

    def store(self, cache: LayerCache, entries: Entries) -> LayerCache:
        def local(stored: Array, new: Array, pages: Array, offsets: Array) -> Array:
            new = new.reshape(*offsets.shape, -1).astype(stored.dtype)
            return stored.at[pages[0], offsets].set(new, mode="drop")

        def store(name: str, new: Array) -> Array:
            spec = pages_spec(self.layout, heads=new.shape[2])
            run = self.layout.shard_map(local, (spec, P("dp", None, spec[2]), *slots), spec)
            return run(cache.stored[name], new, self.pages[cache.memory.retention], self.offsets)

        slots = _BY_RANK, P("dp")
        return cache.storing({name: store(name, new) for name, new in entries.items()})

    def read(self, cache: LayerCache) -> dict[str, Array]:
        """The stored entries of the pass's rows, with heads side by side and zeros for padding."""

        def local(stored: Array, pages: Array, offsets: Array) -> Array:
            mine = stored.at[pages[0], offsets].get(mode="fill", fill_value=0)
            return jax.lax.psum(mine, "cp") if self.layout.axis("cp") else mine

        def load(stored: Array) -> Array:
            tp = self.layout.axis("tp", dividing=stored.shape[-1])
            specs = (P("dp", "cp", tp), _BY_RANK, P("dp"))
            run = self.layout.shard_map(local, specs, P("dp", None, tp))
            return run(stored, self.pages[cache.memory.retention], self.offsets)

        return jax.tree.map(load, cache.stored)

    def gqa(
        self,
        q: Array,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        return with_sinks(self.gqa_with_lse(q, cache, scale, window), sinks)

    def mla(self, q: Array, cache: LayerCache, scale: float, rank: int) -> Array:
        return self.mla_with_lse(q, cache, scale, rank)[0]

    def select(self, q: Array, weights: Array, cache: LayerCache, k: int) -> Selection:
        return self.select_with_scores(q, weights, cache, k)[0]

    def sparse_mla(
        self, q: Array, cache: LayerCache, selection: Selection, scale: float, rank: int
    ) -> Array:
        return self.sparse_mla_with_lse(q, cache, selection, scale, rank)[0]

    def recur(self, cache: LayerCache, inputs: Any) -> tuple[Any, LayerCache]:
        return cache.recurrence.recur(self, cache, inputs)

    def gqa_with_lse(
        self, q: Array, cache: LayerCache, scale: float, window: int | None
    ) -> Attended:
        # Query heads are split only together with their KV heads, so the two always pair up.
        spec = pages_spec(self.layout, heads=cache.stored["keys"].shape[-1] // q.shape[-1])
        starts = None
        if (window := cache.window(window)) is not None:
            ends = self.positions if self.window_ends is None else self.window_ends
            starts = _on_each_rank(jnp.maximum(ends + 1 - window, 0), self.layout)

        def attend(
            q: Array, pools: list[Array], table: Array, limits: Array, starts: Any
        ) -> Attended:
            return paged_gqa(
                *(q, *pools, table, limits[0]),
                scale=scale,
                key_starts=None if starts is None else starts[0],
                implementation=self.layout.implementation,
            )

        pools = [cache.stored["keys"], cache.stored["values"]], spec
        return self._attend(attend, q, spec[2], pools, *self._paging(cache), (starts, _BY_RANK))

    def mla_with_lse(self, q: Array, cache: LayerCache, scale: float, rank: int) -> Attended:
        def attend(q: Array, latents: Array, table: Array, limits: Array) -> Attended:
            return paged_mla(
                *(q, latents, table, limits[0]),
                scale=scale,
                value_width=rank,
                implementation=self.layout.implementation,
            )

        return self.attend_to_latents(attend, q, cache)

    def select_with_scores(self, q: Array, weights: Array, cache: LayerCache, k: int) -> Candidates:
        layout = self.layout

        def local(q: Array, weights: Array, keys: Array, table: Array, limits: Array) -> Candidates:
            scores = paged_index_scores(
                q, weights, keys, table, limits[0], implementation=layout.other_kernels
            )
            return best_across_ranks(overflows_first(scores, q.dtype), limits[0], k, layout)

        specs = (P("dp"), P("dp"), pages_spec(layout, heads=1), P("dp"), _BY_RANK)
        run = layout.shard_map(local, specs, P("dp"))
        return run(q, weights, cache.stored["index_keys"], self._table(cache), self.key_limits)

    def sparse_mla_with_lse(
        self, q: Array, cache: LayerCache, selection: Selection, scale: float, rank: int
    ) -> Attended:
        def attend(
            q: Array, latents: Array, table: Array, limits: Array, chosen: Array
        ) -> Attended:
            slots = own_slots(chosen, self.layout)
            return sparse_mla(
                *(q, latents, table, jnp.where(slots < limits[0, ..., None], slots, -1)),
                scale=scale,
                value_width=rank,
                filled=1 / self.layout.size("cp"),
                implementation=self.layout.implementation,
            )

        return self.attend_to_latents(attend, q, cache, (selection, P("dp")))

    def attend_to_latents(
        self, attend: Callable[..., Attended], q: Array, cache: LayerCache, *more: _Operand
    ) -> Attended:
        """Merges the ranks' `attend(q, latents, table, limits, *more)`. `more` come with specs."""
        latents = cache.stored["latents"], pages_spec(self.layout, heads=1)
        tp = self.layout.axis("tp", dividing=q.shape[2])
        return self._attend(attend, q, tp, latents, *self._paging(cache), *more)

    def _attend(
        self, attend: Callable[..., Attended], q: Array, tp: str | None, *operands: _Operand
    ) -> Attended:
        """Runs `attend(q, *operands)` on each rank, for the heads of its `tp`, and merges them."""
        layout, (arrays, specs) = self.layout, zip(*operands, strict=True)
        axes = layout.with_cp(tp, q.shape[2])
        if axes == tp:
            local = partial(attend_across_ranks, attend, axis_name=layout.axis("cp"))
        else:
            local = partial(attend_with_own_heads, attend, axis_name="cp")
        heads = P("dp", None, axes)
        attended = layout.shard_map(local, (heads, *specs), (heads, heads))(q, *arrays)
        return layout.constrain(attended, P(*layout.rows, axes))

    def _paging(self, cache: LayerCache) -> tuple[_Operand, _Operand]:
        return (self._table(cache), P("dp")), (self.key_limits, _BY_RANK)

    def _table(self, cache: LayerCache) -> Int[Array, "batch max_pages"]:
        return self.page_tables[cache.memory.retention]


def _divmod(slots: Array, size: int) -> tuple[Array, Array]:
    """For slots that are not negative. `jnp.divmod` takes a dozen operations more, for the rest."""
    return jax.lax.div(slots, size), jax.lax.rem(slots, size)


def _on_each_rank(
    lengths: Int[Array, "batch rows"], layout: Layout
) -> Int[Array, "ranks batch rows"]:
    ranks = layout.size("cp")
    return local_seq_lens(lengths, ranks, jnp.arange(ranks)[:, None, None], layout.interleave)
