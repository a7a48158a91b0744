"""The memory of a recurrent layer: one state, which no length can rewind.

A page holds the state after the last of its tokens so far. So a full page is a snapshot that a
prefix hit can resume from, and a request needs only its newest. Verification changes no state: it
stages its inputs, and the commit replays those that were kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from specdec.memory.kind import Exported, LayerCache, Memory, Page, Retention
from specdec.memory.paged import NOWHERE, PagedView
from specdec.parallel.layout import Layout

type Step = Callable[[Array, Any], tuple[Array, Any]]


@dataclass(frozen=True)
class Stateful(Memory):
    """Arrays that sum up all of a request's tokens. Each view's `recur` is one method here."""

    @property
    def retention(self) -> Retention:
        # Of a prefill pass, the page that it ends in and the snapshot before that.
        return Retention(reads=1, writes=2)

    def unpaged(
        self, cache: LayerCache, inputs: Any, positions: Int[Array, "batch rows"]
    ) -> tuple[Any, LayerCache]:
        """Goes on from what the cache holds, if anything. Position 0 starts another text."""
        raise NotImplementedError

    def recur(self, view: PagedView, cache: LayerCache, inputs: Any) -> tuple[Any, LayerCache]:
        """Takes in the real rows, in order, and leaves the states in their pages."""
        raise NotImplementedError

    def stage(
        self,
        view: PagedView,
        cache: LayerCache,
        inputs: Any,
        ancestry: Bool[Array, "batch nodes nodes"],
    ) -> tuple[Any, LayerCache]:
        """The outputs of the last nodes of a chain or a tree. The cache has staged the others."""
        raise NotImplementedError

    def export(self, view: PagedView, cache: LayerCache) -> Exported:
        return Exported({}, self._read(view, cache, view.ends))

    def adopt(self, view: PagedView, cache: LayerCache, exported: Exported) -> LayerCache:
        def local(stored: dict, states: dict, pages: Array) -> dict:
            return {name: x.at[pages].set(states[name], mode="drop") for name, x in stored.items()}

        specs = self._specs(view.layout)
        run = view.layout.shard_map(local, (specs, specs, P("dp")), specs)
        pages = self._pages_after(view, view.ends)
        return cache.storing(run(cache.stored, exported.per_request, pages))

    def _read(self, view: PagedView, cache: LayerCache, lengths: Int[Array, "batch"]) -> dict:
        def local(stored: dict, pages: Array) -> dict:
            return {name: _at(x, pages) for name, x in stored.items()}

        specs = self._specs(view.layout)
        run = view.layout.shard_map(local, (specs, P("dp")), specs)
        return run(cache.stored, self._pages_after(view, lengths))

    def _pages_after(self, view: PagedView, lengths: Int[Array, "batch"]) -> Int[Array, "batch"]:
        """Where each request's state after `lengths` tokens is."""
        tables, page_tokens = view.page_tables[self.retention], view.layout.page_tokens
        return jax.vmap(page_at, (0, 0, None))(tables, lengths - 1, page_tokens)

    def _specs(self, layout: Layout) -> dict[str, P]:
        return {name: page.spec for name, page in self.pages(layout, jnp.float32).items()}


@dataclass(frozen=True)
class Recurrent(Stateful):
    """A float32 state for each request, which starts as zeros.

    Attributes:
        step: From a state and one token's inputs to the next state and that token's outputs, with
            no batch axis. It is replayed without the layer, so any weights come in the inputs.

    >>> running_sum = Recurrent((), lambda total, x: (total + x, total + x))
    >>> running_sum.along(jnp.float32(1), jnp.ones(3), fresh=jnp.zeros(3, bool))[1].tolist()
    [2.0, 3.0, 4.0]
    """

    shape: tuple[int, ...]
    step: Step

    def pages(self, layout: Layout, dtype: DTypeLike) -> dict[str, Page]:
        return {"state": Page(self.shape, jnp.float32, P("dp"))}

    def along(self, state: Array, inputs: Any, fresh: Bool[Array, "rows"]) -> tuple[Array, Any]:
        """One request's last state and outputs. A row that is `fresh` starts another text."""

        def advance(state: Array, row: Any) -> tuple[Array, Any]:
            return self.step(jnp.where(row[1], 0, state), row[0])

        return jax.lax.scan(advance, state, (inputs, fresh))

    def unpaged(
        self, cache: LayerCache, inputs: Any, positions: Int[Array, "batch rows"]
    ) -> tuple[Any, LayerCache]:
        state = cache.stored.get("state", jnp.zeros((len(positions), *self.shape)))
        state, outputs = jax.vmap(self.along)(state, inputs, positions == 0)
        return outputs, cache.storing({"state": state})

    def stage(
        self,
        view: PagedView,
        cache: LayerCache,
        inputs: Any,
        ancestry: Bool[Array, "batch nodes nodes"],
    ) -> tuple[Any, LayerCache]:
        cache, nodes = cache.staging({"inputs": inputs}), jnp.arange(ancestry.shape[1])
        parents = jnp.where(ancestry & (nodes < nodes[:, None]), nodes, -1).max(axis=-1)
        outputs = self.branching(view, cache, cache.staged["inputs"], parents)
        return jax.tree.map(lambda x: x[:, -view.positions.shape[1] :], outputs), cache

    def branching(
        self, view: PagedView, cache: LayerCache, inputs: Any, parents: Int[Array, "batch rows"]
    ) -> Any:
        """The outputs of rows that each follow an earlier one, or with -1 the stored state."""

        def request(stored: Array, inputs: Any, parents: Array) -> Any:
            def advance(states: Array, row: Any) -> tuple[Array, Any]:
                index, parent, inputs = row
                state, outputs = self.step(states[parent + 1], inputs)
                return states.at[index + 1].set(state), outputs

            states = jnp.broadcast_to(stored, (len(parents) + 1, *self.shape))
            return jax.lax.scan(advance, states, (jnp.arange(len(parents)), parents, inputs))[1]

        return jax.vmap(request)(self._read(view, cache, view.starts)["state"], inputs, parents)

    def recur(self, view: PagedView, cache: LayerCache, inputs: Any) -> tuple[Any, LayerCache]:
        page_tokens = view.layout.page_tokens

        def advance(held: Any, row: Any) -> tuple[Any, Any]:
            (pages, state), (inputs, real, page) = held, row
            after, outputs = self.step(state, inputs)
            return (pages.at[page].set(after, mode="drop"), jnp.where(real, after, state)), outputs

        def piece(held: Any, rows: Any) -> tuple[Any, Any]:
            (pages, state, last_table, last_end), (inputs, positions, table, start, end) = (
                held,
                rows,
            )
            # A piece that goes on from the one before it may have no page between them.
            goes_on = (table == last_table).all() & (start == last_end)
            state = jnp.where(goes_on, state, _at(pages, page_at(table, start - 1, page_tokens)))
            order = jnp.argsort(positions)
            inputs, positions = jax.tree.map(lambda x: x[order], (inputs, positions))
            real = positions < end
            last = (positions + 1 == end) | ((positions + 1) % page_tokens == 0)
            saved = jnp.where(real & last, page_at(table, positions, page_tokens), NOWHERE)
            (pages, state), outputs = jax.lax.scan(advance, (pages, state), (inputs, real, saved))
            return (pages, state, table, end), jax.tree.map(lambda x: x[order.argsort()], outputs)

        def local(pages: Array, rows: Any) -> tuple[Array, Any]:
            first = pages, jnp.zeros_like(pages[0]), rows[2][0], jnp.full_like(rows[3][0], -1)
            last, outputs = jax.lax.scan(piece, first, rows)
            return last[0], outputs

        rows = inputs, view.positions, view.page_tables[self.retention], view.starts, view.ends
        pages, outputs = view.layout.shard_map(local, P("dp"), P("dp"))(cache.stored["state"], rows)
        return outputs, cache.storing({"state": pages})

    def commit(self, view: PagedView, cache: LayerCache, kept: dict[str, Any]) -> LayerCache:
        return self.recur(view, cache, kept["inputs"])[1]


def page_at(table: Int[Array, "pages"], positions: Array, page_tokens: int) -> Array:
    """The pages that hold `positions`, or `NOWHERE`."""
    pages = table.at[positions // page_tokens].get(mode="fill", fill_value=-1)
    return jnp.where((positions < 0) | (pages < 0), NOWHERE, pages)


def _at(stored: Array, pages: Array) -> Array:
    return stored.at[pages].get(mode="fill", fill_value=0)
