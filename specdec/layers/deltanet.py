"""Gated DeltaNet: attention's place is taken by one matrix a head, which each token corrects."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specdec.layers.config import DeltaNetConfig
from specdec.layers.linear import Linear, project_each, project_onto, random_matrix
from specdec.layers.norms import RMSNorm
from specdec.memory.gated_delta import DeltaInputs, GatedDelta
from specdec.memory.kind import LayerCache
from specdec.memory.view import View


class Convolution(nnx.Module):
    def __init__(self, channels: int, span: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.weight = nnx.Param(random_matrix((channels, 1, span), rngs, dtype))


class DeltaNet(nnx.Module):
    def __init__(
        self, config: DeltaNetConfig, hidden: int, eps: float, *, rngs: nnx.Rngs, dtype: DTypeLike
    ):
        self.config = config
        heads, values = config.value_heads, config.value_heads * config.value_dim
        channels = 2 * config.key_heads * config.key_dim + values
        linear = partial(Linear, hidden, rngs=rngs, dtype=dtype)
        if config.grouped:
            self.in_proj_qkvz, self.in_proj_ba = linear(channels + values), linear(2 * heads)
        else:
            self.in_proj_qkv, self.in_proj_z = linear(channels), linear(values)
            self.in_proj_b, self.in_proj_a = linear(heads), linear(heads)
        self.conv1d = Convolution(channels, config.conv, rngs=rngs, dtype=dtype)
        # Float32 in every model: an error in the decay grows with each token.
        self.A_log = nnx.Param(jnp.zeros(heads, jnp.float32))
        self.dt_bias = nnx.Param(jnp.zeros(heads, jnp.float32))
        self.norm = RMSNorm(config.value_dim, eps, dtype=dtype)
        self.out_proj = Linear(values, hidden, rngs=rngs, dtype=dtype)

    @property
    def cache_spec(self) -> GatedDelta:
        config = self.config
        return GatedDelta(
            key_heads=config.key_heads,
            value_heads=config.value_heads,
            key_width=config.key_dim,
            value_width=config.value_dim,
            taps=config.conv,
        )

    def __call__(
        self,
        x: Float[Array, "batch rows hidden"],
        view: View,
        cache: LayerCache,
        *,
        norm: RMSNorm | None = None,
        residual: Array | None = None,
        ahead: Sequence[Linear] = (),
    ) -> tuple[Float[Array, "batch rows hidden"], LayerCache]:
        """A `norm` of the input and a `residual` for the output run inside the kernels."""
        qkv, z, b, a = self._projected(x, view, norm)
        decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(a + self.dt_bias[...])
        step = jax.nn.sigmoid(b.astype(jnp.float32))
        out, cache = view.recur(cache, DeltaInputs(qkv, decay, step, self.conv1d.weight[:, 0]))
        out = self.norm(out.astype(jnp.float32)).reshape(z.shape)
        out *= jax.nn.silu(z.astype(jnp.float32))
        return project_onto(residual, out.astype(x.dtype), view.layout, self.out_proj, ahead), cache

    def _projected(self, x: Array, view: View, norm: RMSNorm | None) -> Sequence[Array]:
        """All queries, keys and values side by side; the output's gate; the step; the decay."""
        config = self.config
        project = partial(project_each, x, view.layout, norm=norm, ahead=[self.out_proj])
        if not config.grouped:
            return project(self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)

        def ungrouped(joined: Array, *widths: int) -> list[Array]:
            heads = joined.reshape(*x.shape[:2], config.key_heads, -1)
            return [part.reshape(*x.shape[:2], -1) for part in jax.lax.split(heads, widths, 3)]

        qkvz, ba = project(self.in_proj_qkvz, self.in_proj_ba)
        group = config.value_heads // config.key_heads
        *qkv, z = ungrouped(qkvz, *[config.key_dim] * 2, *[group * config.value_dim] * 2)
        return jnp.concatenate(qkv, axis=-1), z, *ungrouped(ba, group, group)
