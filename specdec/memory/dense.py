"""Passes with no pages, under any mask: for training, for references, and within a tree."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import top_k_positions
from pallas_kernels.products import einsum
from specdec.memory.kind import LayerCache, appended
from specdec.memory.overflow import overflows_first, safe_to_store
from specdec.memory.view import Entries, Selection, with_sinks
from specdec.parallel.layout import Layout


def masked_attention(
    q: Float[Array, "batch rows heads width"],
    keys: Float[Array, "batch keys kv_heads width"],
    values: Float[Array, "batch keys kv_heads out"],
    mask: Bool[Array, "#batch rows keys"],
    scale: float,
) -> tuple[Float[Array, "batch rows heads out"], Float[Array, "batch rows heads"]]:
    """Attention under any mask, with its lse. A row with no keys gives 0 and -inf."""
    grouped = q.reshape(*q.shape[:2], keys.shape[2], -1, q.shape[-1])
    scores = scale * einsum("bqhgd,bshd->bhgqs", grouped, keys, jnp.float32)
    scores = jnp.where(mask[:, None, None], scores, jnp.finfo(jnp.float32).min)
    out = einsum("bhgqs,bshd->bqhgd", jax.nn.softmax(scores).astype(values.dtype), values)
    lse = jnp.moveaxis(jax.nn.logsumexp(scores, axis=-1), -1, 1).reshape(q.shape[:3])
    seen = mask.any(axis=-1)[..., None]
    out = jnp.where(seen[..., None], out.reshape(*q.shape[:3], -1), 0)
    return out, jnp.where(seen, lse, -jnp.inf)


class DenseView(struct.PyTreeNode):
    """A pass with no pages. A layer's cache starts empty, and each pass appends its entries."""

    positions: Int[Array, "#batch rows"]
    key_positions: Int[Array, "#batch keys"]
    mask: Bool[Array, "#batch rows keys"]
    layout: Layout = struct.field(pytree_node=False, default=Layout())
    window_ends: Int[Array, "#batch rows"] | None = None
    """The position from which each row's sliding window reaches back, if not its own."""

    @classmethod
    def over(cls, rows: int, *, start: int = 0, causal: bool = True) -> Self:
        """`rows` consecutive tokens that follow the `start` already in the caches."""
        keys = jnp.arange(start + rows)[None]
        positions = keys[:, start:]
        return cls(positions, keys, (keys[:, None] <= positions[..., None]) | (not causal))

    def write(self, cache: LayerCache, entries: Entries) -> LayerCache:
        return cache.replace(stored=appended(cache.stored, safe_to_store(entries)))

    def gqa(
        self,
        q: Array,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        keys, values = cache.stored["keys"], cache.stored["values"]
        mask = self.within(cache.window(window))
        return with_sinks(masked_attention(q, keys, values, mask, scale), sinks)

    def mla(self, q: Array, cache: LayerCache, scale: float, rank: int) -> Array:
        latents = cache.stored["latents"]
        return masked_attention(q, latents, latents[..., :rank], self.mask, scale)[0]

    def select(self, q: Array, weights: Array, cache: LayerCache, k: int) -> Selection:
        scores = jax.lax.stop_gradient(self.index_scores(q, weights, cache.stored["index_keys"]))
        best = top_k_positions(overflows_first(scores, q.dtype), k, implementation="xla")
        return jnp.where(best < 0, -1, jnp.take_along_axis(self.key_positions[:, None], best, 2))

    def sparse_mla(
        self, q: Array, cache: LayerCache, selection: Selection, scale: float, rank: int
    ) -> Array:
        return self.replace(mask=self.among(selection)).mla(q, cache, scale, rank)

    def recur(self, cache: LayerCache, inputs: Any) -> tuple[Any, LayerCache]:
        rows = jax.tree.leaves(inputs)[0].shape[:2]
        return cache.recurrence.unpaged(cache, inputs, jnp.broadcast_to(self.positions, rows))

    def index_scores(
        self, q: Array, weights: Array, keys: Array
    ) -> Float[Array, "batch rows keys"]:
        """What `select` goes by. An indexer learns through these: a selection has no gradient."""
        products = einsum("bqhd,bsd->bqhs", q, keys[:, :, 0], jnp.float32)
        scores = (weights[..., None] * jax.nn.relu(products)).sum(axis=2)
        return jnp.where(self.mask, scores, -jnp.inf)

    def among(self, selection: Selection) -> Bool[Array, "batch rows keys"]:
        """The mask, less the keys whose positions were not selected."""
        # Keys skip no position, so a table with a column for each key has one for each position.
        count = self.key_positions.shape[1]
        first = self.key_positions.min(axis=1)[:, None, None]
        columns = jnp.where(selection >= first, selection - first, count)
        table = jnp.zeros((*selection.shape[:2], count), bool)
        table = jnp.put_along_axis(table, columns, True, axis=2, inplace=False, mode="drop")
        return self.mask & jnp.take_along_axis(table, self.key_positions[:, None] - first, axis=2)

    def within(self, window: int | None) -> Bool[Array, "#batch rows keys"]:
        """The mask, less the keys that a sliding window has left behind."""
        if window is None:
            return self.mask
        ends = self.positions if self.window_ends is None else self.window_ends
        return self.mask & (ends[..., None] - self.key_positions[:, None] < window)
