"""The feed-forward blocks: SwiGLU, and DeepSeek's mixture of them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import grouped_matmul
from specdec.layers.config import MLPConfig, MoEConfig
from specdec.layers.linear import Linear, project, project_onto, random_matrix, swiglu
from specdec.layers.norms import RMSNorm
from specdec.parallel.layout import Layout


class MLP(nnx.Module):
    def __init__(self, config: MLPConfig, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        linear = partial(Linear, bias=config.bias, rngs=rngs, dtype=dtype)
        self.gate_proj = linear(hidden, config.width)
        self.up_proj = linear(hidden, config.width)
        self.down_proj = linear(config.width, hidden)

    def __call__(
        self,
        x: Float[Array, "... hidden"],
        layout: Layout,
        *,
        norm: RMSNorm | None = None,
        residual: Array | None = None,
    ) -> Float[Array, "... hidden"]:
        """A `norm` of the input and a `residual` for the output run inside the kernels."""
        wide = swiglu(x, layout, self.gate_proj, self.up_proj, norm, ahead=[self.down_proj])
        return project_onto(residual, wide, layout, self.down_proj)


class Router(nnx.Module):
    def __init__(self, config: MoEConfig, hidden: int, *, rngs: nnx.Rngs):
        self.config = config
        # Float32 in every model: rounding here changes which experts run.
        self.weight = nnx.Param(random_matrix((config.experts, hidden), rngs, jnp.float32))
        if config.scoring == "sigmoid":
            self.e_score_correction_bias = nnx.Param(jnp.zeros(config.experts, jnp.float32))

    def __call__(
        self, x: Float[Array, "... hidden"]
    ) -> tuple[Int[Array, "... chosen"], Float[Array, "... chosen"]]:
        """Each token's experts and their weights."""
        config = self.config
        logits = project(x, self.weight[...], jnp.float32)
        if config.scoring == "sigmoid":
            scores = jax.nn.sigmoid(logits)
            merit, judged_by = scores + self.e_score_correction_bias[...], 2
        else:
            scores = jax.nn.softmax(logits)
            merit, judged_by = scores, 1

        if config.groups_per_token < config.groups:
            grouped = merit.reshape(*merit.shape[:-1], config.groups, -1)
            group_merit = jax.lax.top_k(grouped, judged_by)[0].sum(axis=-1)
            best = jax.lax.top_k(group_merit, config.groups_per_token)[1]
            allowed = (best[..., None] == jnp.arange(config.groups)).any(axis=-2)
            merit = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(merit.shape)

        chosen = jax.lax.top_k(merit, config.experts_per_token)[1]
        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if config.normalize:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
        return chosen, weights * config.scale


class PerExpert(nnx.Param):
    """A matrix for each routed expert, along a first axis."""


class Experts(nnx.Module):
    """The routed experts' matrices, stacked."""

    activation: Callable[[Array], Array] = staticmethod(jax.nn.silu)

    def __init__(self, config: MoEConfig, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.gate_proj = PerExpert(
            random_matrix((config.experts, config.width, hidden), rngs, dtype)
        )
        self.up_proj = PerExpert(random_matrix((config.experts, config.width, hidden), rngs, dtype))
        self.down_proj = PerExpert(
            random_matrix((config.experts, hidden, config.width), rngs, dtype)
        )

    def __call__(
        self,
        x: Float[Array, "batch rows hidden"],
        chosen: Int[Array, "batch rows chosen"],
        weights: Float[Array, "batch rows chosen"],
        layout: Layout,
    ) -> Float[Array, "batch rows hidden"]:
        # Each rank holds a slice of every expert, so routing cannot unbalance the ranks.
        tp = layout.axis("tp", dividing=self.gate_proj.shape[1])

        def local(x: Array, chosen: Array, weights: Array, *matrices: Array) -> Array:
            gate, up, down = matrices
            order = jnp.argsort(chosen.ravel())
            sizes = (chosen.reshape(-1, 1) == jnp.arange(len(gate))).sum(axis=0)
            matmul = partial(grouped_matmul, group_sizes=sizes, implementation=layout.other_kernels)
            rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
            rows = matmul(self.activation(matmul(rows, gate)) * matmul(rows, up), down)
            rows = rows[jnp.argsort(order)].reshape(*chosen.shape, -1)
            out = (rows * weights[..., None]).sum(axis=-2).astype(x.dtype)
            return jax.lax.psum(out, tp) if tp else out

        rows, wide, narrow = layout.rows, P(None, tp), P(None, None, tp)
        run = layout.shard_map(local, (rows, rows, rows, wide, wide, narrow), rows)
        return run(x, chosen, weights, self.gate_proj[...], self.up_proj[...], self.down_proj[...])


class MoE(nnx.Module):
    def __init__(self, config: MoEConfig, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.gate = Router(config, hidden, rngs=rngs)
        self.experts = Experts(config, hidden, rngs=rngs, dtype=dtype)
        shared = MLPConfig(width=config.width * config.shared_experts)
        self.shared_experts = MLP(shared, hidden, rngs=rngs, dtype=dtype) if shared.width else None

    def __call__(
        self, x: Float[Array, "batch rows hidden"], layout: Layout
    ) -> Float[Array, "batch rows hidden"]:
        out = self.experts(x, *self.gate(x), layout)
        return out if self.shared_experts is None else out + self.shared_experts(x, layout)
