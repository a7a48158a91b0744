"""Multi-head latent attention, always in absorbed form: the cache holds latents, never heads."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specdec.models.config import MLAConfig
from specdec.models.linear import Linear, einsum
from specdec.models.norms import RMSNorm
from specdec.models.rope import rotate
from specdec.models.view import Entries, Entry, LayerSpec, Pool, View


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

    @property
    def cache_spec(self) -> LayerSpec:
        return {"latents": Entry(1, self.config.kv_rank + self.config.rope_dim)}

    def entries(
        self, x: Float[Array, "batch rows inputs"], positions: Int[Array, "batch rows"]
    ) -> Entries:
        """What later tokens need of these."""
        latent, rope = jnp.split(self.kv_a_proj_with_mqa(x)[:, :, None], [self.config.kv_rank], -1)
        parts = [self.kv_a_layernorm(latent), rotate(rope, positions, self.config.rope)]
        return {"latents": jnp.concatenate(parts, axis=-1)}

    def __call__(
        self, x: Float[Array, "batch rows inputs"], view: View, pool: Pool
    ) -> tuple[Float[Array, "batch rows outputs"], Pool]:
        config = self.config
        pool = view.write(pool, self.entries(x, view.positions))
        if config.q_rank is None:
            q = self.q_proj(x)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        nope, rope = jnp.split(q.reshape(*x.shape[:2], config.heads, -1), [config.nope_dim], -1)

        up = self.kv_b_proj.weight[...].reshape(config.heads, -1, config.kv_rank)
        up_key, up_value = jnp.split(up, [config.nope_dim], axis=1)
        parts = [einsum("bqhd,hdr->bqhr", nope, up_key), rotate(rope, view.positions, config.rope)]
        latent = view.mla(jnp.concatenate(parts, axis=-1), pool, config.scale, config.kv_rank)
        out = einsum("bqhr,hdr->bqhd", latent, up_value)
        return self.o_proj(out.reshape(*x.shape[:2], -1)), pool
