"""Mixtures of experts that are not DeepSeek's: Qwen's hybrids', and gpt-oss's."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specdec.layers.config import MLPConfig, MoEConfig
from specdec.layers.linear import Linear
from specdec.layers.moe import MLP, ClampedExperts, MoE
from specdec.parallel.layout import Layout


class GatedSharedMoE(MoE):
    """Each token also decides how much it takes of the shared expert."""

    def __init__(self, config: MoEConfig, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        super().__init__(config, hidden, rngs=rngs, dtype=dtype)
        shared = MLPConfig(width=config.gated_shared_width)
        self.shared_expert = MLP(shared, hidden, rngs=rngs, dtype=dtype)
        self.shared_expert_gate = Linear(hidden, 1, rngs=rngs, dtype=dtype)

    def __call__(
        self, x: Float[Array, "batch rows hidden"], layout: Layout
    ) -> Float[Array, "batch rows hidden"]:
        share = jax.nn.sigmoid(self.shared_expert_gate(x))
        return super().__call__(x, layout) + share * self.shared_expert(x, layout)


class ClampedMoE(nnx.Module):
    """gpt-oss's, whose router has a bias."""

    def __init__(self, config: MoEConfig, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.count = config.experts_per_token
        # Float32 in every model: rounding here changes which experts run.
        self.router = Linear(hidden, config.experts, bias=True, rngs=rngs, dtype=jnp.float32)
        self.experts = ClampedExperts(config, hidden, rngs=rngs, dtype=dtype)

    def __call__(
        self, x: Float[Array, "batch rows hidden"], layout: Layout
    ) -> Float[Array, "batch rows hidden"]:
        best, chosen = jax.lax.top_k(self.router(x), self.count)
        return self.experts(x, chosen, jax.nn.softmax(best), layout)


def feed_forward_block(
    config: MLPConfig | MoEConfig, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike
) -> MLP | MoE | ClampedMoE:
    if isinstance(config, MLPConfig):
        return MLP(config, hidden, rngs=rngs, dtype=dtype)
    if config.limit is not None:
        return ClampedMoE(config, hidden, rngs=rngs, dtype=dtype)
    kind = GatedSharedMoE if config.gated_shared_width else MoE
    return kind(config, hidden, rngs=rngs, dtype=dtype)
