"""Multi-head latent attention. The cache holds latents, never heads."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import stored_width
from pallas_kernels.backends import target_device
from pallas_kernels.products import einsum
from specdec.layers.config import MLAConfig
from specdec.layers.indexer import Indexer, SparseView
from specdec.layers.linear import Linear, project_each, project_onto, widened
from specdec.layers.norms import RMSNorm
from specdec.layers.rope import rotate
from specdec.memory.expanded import expanded_or
from specdec.memory.kind import LayerCache
from specdec.memory.overflow import contained
from specdec.memory.tokens import Entry
from specdec.memory.view import Entries, Selection, View
from specdec.parallel.layout import Layout


class MLA(nnx.Module):
    def __init__(
        self, config: MLAConfig, inputs: int, outputs: int, *, rngs: nnx.Rngs, dtype: DTypeLike
    ):
        self.config = config
        heads, rank = config.heads, config.kv_rank
        linear = partial(Linear, rngs=rngs, dtype=dtype)
        q_width = heads * (config.nope_dim + config.rope_dim)
        if config.q_rank is None:
            self.q_proj = linear(inputs, q_width)
        else:
            self.q_a_proj = linear(inputs, config.q_rank, bias=config.bias)
            self.q_a_layernorm = RMSNorm(config.q_rank, config.latent_eps, dtype=dtype)
            self.q_b_proj = linear(config.q_rank, q_width)
        self.kv_a_proj_with_mqa = linear(inputs, rank + config.rope_dim, bias=config.bias)
        self.kv_a_layernorm = RMSNorm(rank, config.latent_eps, dtype=dtype)
        self.kv_b_proj = linear(rank, heads * (config.nope_dim + config.value_dim))
        self.o_proj = linear(heads * config.value_dim, outputs, bias=config.bias)
        indexer = partial(Indexer, inputs=inputs, q_rank=config.q_rank or inputs)
        self.indexer = indexer(config.indexer, rngs=rngs, dtype=dtype) if config.indexer else None

    @property
    def cache_spec(self) -> dict[str, Entry]:
        spec = {"latents": Entry(1, stored_width(self.config.kv_rank + self.config.rope_dim))}
        return spec | (self.indexer.cache_spec if self.indexer else {})

    @property
    def read_by_heads(self) -> list[tuple[Linear, int]]:
        """Ranks that split a head of this matrix would have to gather it in every pass."""
        return [(self.kv_b_proj, self.config.heads)]

    def entries(
        self, x: Float[Array, "batch rows inputs"], positions: Int[Array, "#batch rows"]
    ) -> Entries:
        """What later tokens need of these."""
        index_keys = self.indexer.entries(x, positions) if self.indexer else {}
        return self._latents(self.kv_a_proj_with_mqa(x), positions) | index_keys

    def __call__(
        self, x: Float[Array, "batch rows inputs"], view: View, cache: LayerCache
    ) -> tuple[Float[Array, "batch rows outputs"], LayerCache]:
        config, layout = self.config, view.layout
        view, cache = self.narrow(x, view, cache)
        q, kv = self._compressed(x, layout)
        cache = view.write(cache, self._latents(kv, view.positions))
        if config.q_rank is None:
            (q,) = project_each(q, layout, self.q_proj)
        else:
            (q,) = project_each(q, layout, self.q_b_proj, norm=self.q_a_layernorm)
        nope, rope = jnp.split(q.reshape(*x.shape[:2], config.heads, -1), [config.nope_dim], -1)

        nope, up = widened(nope, self.kv_b_proj.weight[...])
        up = up.reshape(config.heads, -1, config.kv_rank)
        rope = rotate(rope, view.positions, config.rope)

        def absorbed() -> Array:
            up_key, up_value = jnp.split(up, [config.nope_dim], axis=1)
            q = einsum("bqhd,hdr->bqhr", nope, up_key)
            if x.shape[:2] == (1, 1) and target_device().platform == "gpu":
                q = jax.lax.optimization_barrier(q)  # or each thread would make a whole sum
            latent = view.mla(_joined([q, rope]), cache, config.scale, config.kv_rank)
            return einsum("bqhr,hdr->bqhd", latent, up_value)

        q = jnp.concatenate([nope, rope], axis=-1)
        out = expanded_or(absorbed, q, up, view, cache, config.scale, config.value_dim)
        return project_onto(None, out.reshape(*x.shape[:2], -1), layout, self.o_proj), cache

    def narrow(self, x: Array, view: View, cache: LayerCache) -> tuple[View, LayerCache]:
        """Narrows a view to the keys that the indexer selects, unless that is done already."""
        if self.indexer is None or isinstance(view, SparseView):
            return view, cache
        cache = view.write(cache, self.indexer.entries(x, view.positions))
        return SparseView(view, self.select(x, view, cache)), cache

    def select(self, x: Array, view: View, cache: LayerCache) -> Selection:
        """Runs the indexer over a cache that holds the rows' own index keys."""
        assert self.indexer is not None
        q, _ = self._compressed(x, view.layout)
        q_latent = q if self.config.q_rank is None else self.q_a_layernorm(q)
        q, weights = self.indexer.queries(x, q_latent, view.positions)
        return view.select(q, weights, cache, self.indexer.config.top_k)

    def _compressed(self, x: Array, layout: Layout) -> list[Array]:
        """What the queries and the latents are made from, before their norms."""
        if self.config.q_rank is None:
            return [x, *project_each(x, layout, self.kv_a_proj_with_mqa, split=None)]
        return project_each(x, layout, self.q_a_proj, self.kv_a_proj_with_mqa, split=None)

    def _latents(self, kv: Array, positions: Array) -> Entries:
        latent, rope = jnp.split(kv[:, :, None], [self.config.kv_rank], -1)
        wide, eps = latent.astype(jnp.float32), self.config.latent_eps
        # This is the norm's own factor, so it costs no kernel.
        finite = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps) > 0
        latent, rope = self.kv_a_layernorm(latent), rotate(rope, positions, self.config.rope)
        rope, latent = contained(rope, latent, finite)
        return {"latents": _joined([latent, rope])}


def _joined(parts: list[Array]) -> Array:
    """Side by side, then any zeros that this device's pages have after a latent."""
    x = jnp.concatenate(parts, axis=-1)
    spare = stored_width(x.shape[-1]) - x.shape[-1]
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, spare))) if spare else x
