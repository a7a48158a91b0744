"""The memory of a Gated DeltaNet layer: a matrix for each head, and a convolution's last inputs.

Channels are grouped by key head, each with its query, its key and its values, so that tensor
parallelism splits everything along one axis.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import delta_prefill, delta_replay, delta_verify
from pallas_kernels.gated_delta.operands import CARRIED, ZEROS, Saves, Updates
from specdec.memory import lines
from specdec.memory.kind import LayerCache, Page, rows_at
from specdec.memory.lines import Grouped
from specdec.memory.paged import NOWHERE, PagedView
from specdec.memory.recurrent import Stateful, page_at
from specdec.parallel.layout import Layout

_PIECE = 64  # Rows that a pass with no pages solves at once.
_FORGET = -1e4  # A g that leaves exactly nothing of the state.


class DeltaInputs(NamedTuple):
    """What `View.recur` takes for a `GatedDelta`. It gives `[batch, rows, value_heads, width]`.

    Attributes:
        qkv: Before the convolution: all queries, all keys and then all values.
        g: The log of each head's decay, in float32.
        beta: How much of the error in a head's value is corrected, in float32.
        conv: The convolution's weights, from the oldest token's to the row's own.
    """

    qkv: Float[Array, "batch rows channels"]
    g: Float[Array, "batch rows value_heads"]
    beta: Float[Array, "batch rows value_heads"]
    conv: Float[Array, "channels taps"]


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Stateful):
    """A causal convolution of `taps` tokens, SiLU, unit queries and keys, and the delta rule."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int

    def pages(self, layout: Layout, dtype: DTypeLike) -> dict[str, Page]:
        tp, state = self._tp(layout), (self.value_heads, self.key_width, self.value_width)
        channels = 2 * self.key_width + self.value_heads // self.key_heads * self.value_width
        recent = self.taps - 1, self.key_heads, channels
        return {
            "state": Page(state, jnp.float32, P("dp", tp)),
            "recent": Page(recent, jnp.float32, P("dp", None, tp)),
        }

    def unpaged(
        self, cache: LayerCache, inputs: DeltaInputs, positions: Int[Array, "batch rows"]
    ) -> tuple[Array, LayerCache]:
        (batch, rows), x = positions.shape, self._grouped(inputs.qkv)
        pages = self.pages(Layout(), x.dtype)
        held = {name: jnp.zeros((batch, *page.shape)) for name, page in pages.items()}
        held |= cache.stored
        line = jnp.concatenate([held["recent"].astype(x.dtype), x], axis=1)
        taps = [
            jnp.where(positions[..., None, None] >= self.taps - 1 - n, line[:, n : n + rows], 0)
            for n in range(self.taps)
        ]
        g = jnp.where(positions[..., None] == 0, _FORGET, inputs.g)
        mixed = self._mixed(taps, self._grouped(inputs.conv.T), g, inputs.beta)

        width = min(rows, _PIECE)
        pieces = jnp.arange(-(-rows // width), dtype=jnp.int32)
        last = jnp.where(pieces == len(pieces) - 1, 0, -1)[:, None]
        route = jnp.where(pieces, CARRIED, 0), Saves(jnp.full_like(last, width - 1), last)

        def cut(x: Array) -> Array:
            padding = [(0, -rows % width), *(x.ndim - 1) * [(0, 0)]]
            return jnp.pad(x, padding).reshape(-1, width, *x.shape[1:])

        def text(mixed: tuple[Array, Updates], state: Array) -> tuple[Array, Array]:
            q, updates = jax.tree.map(cut, mixed)
            out, states = delta_prefill(q, updates, state[None], *route, implementation="xla")
            return out.reshape(-1, *out.shape[2:])[:rows], states[0]

        out, state = jax.vmap(text)(mixed, held["state"])
        return out, cache.storing({"state": state, "recent": line[:, rows:]})

    def recur(
        self, view: PagedView, cache: LayerCache, inputs: DeltaInputs
    ) -> tuple[Array, LayerCache]:
        def local(stored: dict, rows: tuple, conv: Array, places: tuple) -> tuple[Array, dict]:
            table, starts, counts, positions = places
            # Only a pass that is dealt to context-parallel ranks has its rows out of order.
            order = jnp.argsort(positions) if layout.axis("cp") else None
            x, g, beta = rows if order is None else (rows_at(x, order) for x in rows)
            sources, saves = _route(table, starts, counts, x.shape[1], layout.page_tokens)
            # A piece that goes on from the one before it may have no page between them.
            same, ends = (table[1:] == table[:-1]).all(axis=1), starts + counts
            goes_on = jnp.append(False, same & (starts[1:] == ends[:-1]) & (counts[:-1] > 0))
            sources = jnp.where(goes_on, CARRIED, sources)

            line = lines.chained(stored["recent"], x, sources, counts, saves)
            taps = [line[:, n : n + x.shape[1]] for n in range(self.taps)]
            mixed = self._mixed(taps, conv, g, beta, jnp.arange(x.shape[1]) < counts[:, None])
            out, state = delta_prefill(
                *mixed, stored["state"], sources, saves, implementation=layout.other_kernels
            )
            out = out if order is None else rows_at(out, order.argsort())
            return out, {"state": state, "recent": lines.saved(stored["recent"], line, saves)}

        layout = view.layout
        pages, heads = self._specs(layout), P("dp", None, self._tp(layout))
        run = layout.shard_map(local, (pages, heads, P(None, heads[2]), P("dp")), (heads, pages))
        rows = self._grouped(inputs.qkv), inputs.g, inputs.beta
        places = view.page_tables[self.retention], view.starts, view.counts, view.positions
        out, stored = run(cache.stored, rows, self._grouped(inputs.conv.T), places)
        return out, cache.storing(stored)

    def stage(
        self,
        view: PagedView,
        cache: LayerCache,
        inputs: DeltaInputs,
        ancestry: Bool[Array, "batch nodes nodes"],
    ) -> tuple[Array, LayerCache]:
        def local(stored: dict, rows: tuple, conv: Array, sources: Array, ancestry: Array) -> Any:
            x, g, beta = rows
            line = lines.from_pages(stored["recent"], sources, x)
            taps = [rows_at(line, places) for places in lines.ancestors(ancestry, self.taps - 1)]
            q, updates = self._mixed([*taps, x], conv, g, beta)
            out = delta_verify(
                q, updates, stored["state"], sources, ancestry, implementation=layout.other_kernels
            )
            return out, updates

        layout = view.layout
        pages, heads = self._specs(layout), P("dp", None, self._tp(layout))
        rows = self._grouped(inputs.qkv), inputs.g, inputs.beta
        if cache.staged:  # A tree that grows by levels is solved again from its root.
            old = cache.staged["x"], cache.staged["updates"].g, cache.staged["updates"].beta
            rows = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), old, rows)
        run = layout.shard_map(local, (pages, heads, P(None, heads[2]), P("dp"), P("dp")), heads)
        sources = _slots(self._pages_after(view, view.starts))
        out, updates = run(cache.stored, rows, self._grouped(inputs.conv.T), sources, ancestry)
        staged = {"x": rows[0], "updates": updates}
        return out[:, -inputs.qkv.shape[1] :], cache.replace(staged=staged)

    def commit(self, view: PagedView, cache: LayerCache, kept: dict[str, Any]) -> LayerCache:
        def local(stored: dict, x: Grouped, updates: Updates, places: tuple) -> dict:
            table, starts, counts = places
            sources, saves = _route(table, starts, counts, x.shape[1], layout.page_tokens)
            state = delta_replay(
                updates, stored["state"], sources, saves, implementation=layout.other_kernels
            )
            line = lines.from_pages(stored["recent"], sources, x)
            return {"state": state, "recent": lines.saved(stored["recent"], line, saves)}

        layout = view.layout
        pages, heads = self._specs(layout), P("dp", None, self._tp(layout))
        run = layout.shard_map(local, (pages, heads, heads, P("dp")), pages)
        places = view.page_tables[self.retention], view.starts, view.counts
        return cache.storing(run(cache.stored, kept["x"], kept["updates"], places))

    def _mixed(
        self, taps: list[Grouped], conv: Array, g: Array, beta: Array, real: Array | None = None
    ) -> tuple[Array, Updates]:
        """The delta rule's operands. What is not finite moves to g, to spoil no earlier row."""
        dtype, weights = taps[-1].dtype, conv.astype(jnp.float32)
        y = jax.nn.silu(sum(x * weight for x, weight in zip(taps, weights, strict=True)))
        y, g, beta = y.astype(dtype), g.astype(jnp.float32), beta.astype(jnp.float32)
        finite = jnp.isfinite(y).all(axis=3).repeat(self.value_heads // self.key_heads, axis=2)
        g, beta = jnp.where(finite & ~jnp.isnan(beta), g, jnp.nan), jnp.nan_to_num(beta)
        if real is not None:
            g, beta = (jnp.where(real[..., None], x, 0) for x in (g, beta))
        y = jnp.where(jnp.isfinite(y), y, 0)
        q, k, v = jnp.split(y, [self.key_width, 2 * self.key_width], axis=3)
        q, k = (_unit(q) * self.key_width**-0.5).astype(dtype), _unit(k).astype(dtype)
        return q, Updates(k, v.reshape(*g.shape, -1), g, beta)

    def _grouped(self, x: Float[Array, "... channels"]) -> Array:
        keys = self.key_heads * self.key_width
        parts = jnp.split(x, [keys, 2 * keys], axis=-1)
        return jnp.concatenate([p.reshape(*x.shape[:-1], self.key_heads, -1) for p in parts], -1)

    def _tp(self, layout: Layout) -> str | None:
        return layout.axis("tp", dividing=self.key_heads)


def _unit(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)


def _slots(pages: Array) -> Array:
    return jnp.where(pages == NOWHERE, ZEROS, pages)


def _route(
    tables: Array, starts: Array, counts: Array, rows: int, page_tokens: int
) -> tuple[Int[Array, " batch"], Saves]:
    """The page that each run of rows starts from, and its last row in each page that it reaches."""
    pages = jax.vmap(partial(page_at, page_tokens=page_tokens))
    first = starts[:, None] // page_tokens + jnp.arange(-(-(rows - 1) // page_tokens) + 1)
    begins = jnp.maximum(first * page_tokens, starts[:, None])
    last = jnp.minimum((first + 1) * page_tokens, (starts + counts)[:, None]) - 1
    slots = _slots(pages(tables, jnp.where(last >= begins, last, -1)))
    return _slots(pages(tables, starts - 1)), Saves(jnp.maximum(last - starts[:, None], 0), slots)
