"""DeepSeek Sparse Attention: a small scorer selects the keys that latent attention then reads."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx, struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specdec.layers.config import IndexerConfig
from specdec.layers.linear import Linear, project
from specdec.layers.norms import LayerNorm
from specdec.layers.rope import rotate
from specdec.memory.kind import LayerCache
from specdec.memory.tokens import Entry
from specdec.memory.view import Entries, Selection, View
from specdec.parallel.layout import Layout


class Indexer(nnx.Module):
    def __init__(
        self, config: IndexerConfig, inputs: int, q_rank: int, *, rngs: nnx.Rngs, dtype: DTypeLike
    ):
        self.config = config
        linear = partial(Linear, rngs=rngs, dtype=dtype)
        self.wq_b = linear(q_rank, config.heads * config.head_dim)
        self.wk = linear(inputs, config.head_dim)
        self.k_norm = LayerNorm(config.head_dim, 1e-6, dtype=dtype)
        self.weights_proj = linear(inputs, config.heads)

    @property
    def cache_spec(self) -> dict[str, Entry]:
        return {"index_keys": Entry(1, self.config.head_dim)}

    def entries(
        self, x: Float[Array, "batch rows inputs"], positions: Int[Array, "#batch rows"]
    ) -> Entries:
        return {"index_keys": self._rotated(self.k_norm(self.wk(x))[:, :, None], positions)}

    def queries(
        self,
        x: Float[Array, "batch rows inputs"],
        q_latent: Float[Array, "batch rows q_rank"],
        positions: Int[Array, "#batch rows"],
    ) -> tuple[Float[Array, "batch rows heads width"], Float[Array, "batch rows heads"]]:
        """Each head's query and weight. The weight takes all the scale, which ReLU lets through."""
        heads, width = self.config.heads, self.config.head_dim
        q = self.wq_b(q_latent).reshape(*x.shape[:2], heads, width)
        weights = project(x, self.weights_proj.weight[...], jnp.float32) * (heads * width) ** -0.5
        return self._rotated(q, positions), weights

    def _rotated(self, x: Array, positions: Array) -> Array:
        turned, kept = jnp.split(x, [self.config.rope_dim], axis=-1)
        return jnp.concatenate([rotate(turned, positions, self.config.rope), kept], axis=-1)


class SparseView(struct.PyTreeNode):
    """A view whose keys are selected: any MLA layer that is given it attends to those alone.

    That is all there is to sharing indices, whether between layers or between draft steps.
    """

    view: View
    selection: Selection

    @property
    def positions(self) -> Int[Array, "#batch rows"]:
        return self.view.positions

    @property
    def layout(self) -> Layout:
        return self.view.layout

    def write(self, cache: LayerCache, entries: Entries) -> LayerCache:
        return self.view.write(cache, entries)

    def gqa(
        self,
        q: Array,
        cache: LayerCache,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        raise NotImplementedError("only latent attention can be sparse")

    def mla(self, q: Array, cache: LayerCache, scale: float, rank: int) -> Array:
        return self.sparse_mla(q, cache, self.selection, scale, rank)

    def select(self, q: Array, weights: Array, cache: LayerCache, k: int) -> Selection:
        return self.selection

    def sparse_mla(
        self, q: Array, cache: LayerCache, selection: Selection, scale: float, rank: int
    ) -> Array:
        return self.view.sparse_mla(q, cache, selection, scale, rank)

    def recur(self, cache: LayerCache, inputs: Any) -> tuple[Any, LayerCache]:
        return self.view.recur(cache, inputs)
