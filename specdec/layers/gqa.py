"""Grouped-query attention."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import HeadNorms
from specdec.layers.config import DeltaNetConfig, GQAConfig, MLAConfig
from specdec.layers.linear import Linear, project_each, project_onto
from specdec.layers.norms import RMSNorm
from specdec.layers.rope import rotate, turns_at
from specdec.memory import rotary
from specdec.memory.kind import LayerCache
from specdec.memory.tokens import Entry, Window
from specdec.memory.view import Entries, View


class GQA(nnx.Module):
    def __init__(
        self,
        config: GQAConfig,
        inputs: int,
        outputs: int,
        norm_eps: float,
        *,
        norm: type[RMSNorm] = RMSNorm,
        rngs: nnx.Rngs,
        dtype: DTypeLike,
    ):
        self.config = config
        width = config.head_dim
        queries = config.heads * width * (2 if config.gated else 1)
        linear = partial(Linear, rngs=rngs, dtype=dtype)
        self.q_proj = linear(inputs, queries, bias=config.qkv_bias)
        self.k_proj = linear(inputs, config.kv_heads * width, bias=config.qkv_bias)
        self.v_proj = linear(inputs, config.kv_heads * width, bias=config.qkv_bias)
        self.o_proj = linear(config.heads * width, outputs, bias=config.out_bias)
        self.q_norm = norm(width, norm_eps, dtype=dtype) if config.qk_norm else None
        self.k_norm = norm(width, norm_eps, dtype=dtype) if config.qk_norm else None
        self.sinks = nnx.Param(jnp.zeros(config.heads, dtype)) if config.sinks else None

    @property
    def cache_spec(self) -> dict[str, Entry]:
        entry = Entry(self.config.kv_heads, self.config.head_dim)
        return {"keys": entry, "values": entry}

    @property
    def inputs(self) -> list[Linear]:
        """The layers of its first product."""
        return [self.q_proj, self.k_proj, self.v_proj]

    def entries(
        self, x: Float[Array, "batch rows inputs"], positions: Int[Array, "#batch rows"]
    ) -> Entries:
        """What later tokens need of these."""
        return self._entries(self.k_proj(x), self.v_proj(x), positions)

    def __call__(
        self,
        x: Float[Array, "batch rows inputs"],
        view: View,
        cache: LayerCache,
        *,
        norm: RMSNorm | None = None,
        residual: Array | None = None,
        ahead: Sequence[Linear] = (),
    ) -> tuple[Float[Array, "batch rows outputs"], LayerCache]:
        """A `norm` of the input and a `residual` for the output run inside the kernels."""
        config, layout = self.config, view.layout
        q, keys, values = project_each(x, layout, *self.inputs, norm=norm, ahead=[self.o_proj])
        if config.gated:
            q, gate = jnp.split(q.reshape(*x.shape[:2], config.heads, -1), 2, axis=-1)
        q, cache = self._positioned(q, keys, values, view, cache)
        sinks = None if self.sinks is None else self.sinks[...]
        out = view.gqa(q, cache, config.head_dim**-0.5, config.window, sinks=sinks)
        out = (out * jax.nn.sigmoid(gate) if config.gated else out).reshape(*x.shape[:2], -1)
        return project_onto(residual, out, layout, self.o_proj, ahead), cache

    def _positioned(
        self, q: Array, keys: Array, values: Array, view: View, cache: LayerCache
    ) -> tuple[Float[Array, "batch rows heads width"], LayerCache]:
        """The queries after their norm and RoPE, and the cache with the rows' entries."""
        rope, width, norms = self.config.rope, self.config.head_dim, None
        if not rotary.has_kernel(view, cache, width, q.dtype):
            cache = view.write(cache, self._entries(keys, values, view.positions))
            return self._rotated(q, self.q_norm, view.positions), cache
        if self.q_norm and self.k_norm:
            weights = self.q_norm.weight[...], self.k_norm.weight[...]
            norms = HeadNorms(*weights, self.q_norm.eps, self.q_norm.offset)
        # Where one kernel made all three, XLA sees that these are its result.
        heads = jnp.concatenate([jax.lax.collapse(q, 2), keys, values], axis=2)
        heads, turns = heads.reshape(*q.shape[:2], -1, width), turns_at(view.positions, rope, width)
        return rotary.rotated_and_written(view, cache, heads, turns, norms)

    def _entries(self, keys: Array, values: Array, positions: Array) -> Entries:
        keys = self._rotated(keys, self.k_norm, positions)
        return {"keys": keys, "values": values.reshape(keys.shape)}

    def _rotated(self, x: Array, norm: RMSNorm | None, positions: Array) -> Array:
        heads = x.reshape(*x.shape[:2], -1, self.config.head_dim)
        return rotate(heads if norm is None else norm(heads), positions, self.config.rope)


def window(config: GQAConfig | MLAConfig | DeltaNetConfig, max_length: int) -> Window | None:
    """What a target's layer keeps in place of every token, if its window can fall short of them.

    A drafter's few layers keep them all, so that they share the target's pages and prefix hits.
    """
    if isinstance(config, GQAConfig) and config.window and config.window < max_length:
        return Window(config.window, heads=config.kv_heads, width=config.head_dim)
    return None
