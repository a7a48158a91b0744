"""The feed-forward blocks: SwiGLU, and DeepSeek's mixture of them."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import grouped_matmul, thin_experts, thin_experts_implementation
from pallas_kernels.backends import target_device
from pallas_kernels.quantized import Matrix
from specdec.layers.config import MLPConfig, MoEConfig
from specdec.layers.linear import Linear, project, project_onto, random_matrix, swiglu
from specdec.layers.norms import RMSNorm
from specdec.parallel.experts import ExpertSplit
from specdec.parallel.layout import Layout
from specdec.parallel.matrices import divided

_FEW_ROWS = 16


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
        ahead: Sequence[Linear] = (),
    ) -> Float[Array, "... hidden"]:
        """A `norm` of the input and a `residual` for the output run inside the kernels."""
        wide = swiglu(x, layout, self.gate_proj, self.up_proj, norm, ahead=[self.down_proj])
        return project_onto(residual, wide, layout, self.down_proj, ahead)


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
        config, weight = self.config, self.weight[...]
        # For a few rows a GPU's float32 product and its sort take longer than plain sums do.
        few = math.prod(x.shape[:-1]) <= _FEW_ROWS and target_device().platform == "gpu"
        logits = (x[..., None, :] * weight).sum(-1) if few else project(x, weight, jnp.float32)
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

        count = config.experts_per_token
        chosen = _best_by_rank(merit, count) if few else jax.lax.top_k(merit, count)[1]
        weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if config.normalize:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
        return chosen, weights * config.scale


def _best_by_rank(merit: Float[Array, "... experts"], count: int) -> Int[Array, "... chosen"]:
    """`top_k`'s indices, from how many others beat each one."""
    index, own, other = jnp.arange(merit.shape[-1]), merit[..., None], merit[..., None, :]
    ranks = ((other > own) | ((other == own) & (index < index[:, None]))).sum(axis=-1)
    return jnp.where(ranks[..., None, :] == jnp.arange(count)[:, None], index, 0).max(axis=-1)


class PerExpert(nnx.Param):
    """A matrix for each routed expert, along a first axis."""


class TurnedStack(PerExpert):
    """Checkpoints hold it as one tensor: `[experts, in, out]`, unless that is quantised."""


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
        def expand(
            rows: Array, experts: Array, matmul: Callable, gate: Matrix, up: Matrix
        ) -> Array:
            return self.activation(matmul(rows, gate)) * matmul(rows, up)

        wide = self.gate_proj[...], self.up_proj[...]
        is_swiglu = self.activation is jax.nn.silu
        return _routed(x, chosen, weights, layout, expand, wide, self.down_proj[...], is_swiglu)


class ClampedExperts(nnx.Module):
    """gpt-oss's, which have biases and a clamp. Each gate is the output just before its up."""

    def __init__(self, config: MoEConfig, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        experts, width, self.limit = config.experts, config.width, config.limit
        self.gate_up_proj = TurnedStack(random_matrix((experts, 2 * width, hidden), rngs, dtype))
        self.gate_up_proj_bias = nnx.Param(jnp.zeros((experts, 2 * width), dtype))
        self.down_proj = TurnedStack(random_matrix((experts, hidden, width), rngs, dtype))
        self.down_proj_bias = nnx.Param(jnp.zeros((experts, hidden), dtype))

    def __call__(
        self,
        x: Float[Array, "batch rows hidden"],
        chosen: Int[Array, "batch rows chosen"],
        weights: Float[Array, "batch rows chosen"],
        layout: Layout,
    ) -> Float[Array, "batch rows hidden"]:
        limit = jnp.inf if self.limit is None else self.limit

        def expand(
            rows: Array, experts: Array, matmul: Callable, both: Matrix, bias: Array
        ) -> Array:
            pairs = matmul(rows, both) + bias[experts]
            gate, up = jnp.minimum(pairs[:, ::2], limit), jnp.clip(pairs[:, 1::2], -limit, limit)
            return (up + 1) * gate * jax.nn.sigmoid(1.702 * gate)

        wide = self.gate_up_proj[...], self.gate_up_proj_bias[...]
        out = _routed(x, chosen, weights, layout, expand, wide, self.down_proj[...])
        biases = (self.down_proj_bias[...][chosen] * weights[..., None]).sum(axis=-2)
        return out + biases.astype(out.dtype)


def _routed(
    x: Float[Array, "batch rows hidden"],
    chosen: Int[Array, "batch rows chosen"],
    weights: Float[Array, "batch rows chosen"],
    layout: Layout,
    expand: Callable[..., Array],
    wide: Sequence[Matrix],
    down: Matrix,
    is_swiglu: bool = False,
) -> Float[Array, "batch rows hidden"]:
    """The weighted sum of the chosen experts' results.

    `expand(rows, each row's expert, matmul, *wide)` gives what `down` multiplies. Each of `wide`
    has the experts on its first axis and their width on its second.
    """
    split = ExpertSplit.of(layout, down.shape[0], down.shape[2])

    def local(x: Array, chosen: Array, weights: Array, down: Matrix, *wide: Matrix) -> Array:
        chosen, matrices = split.own(chosen, down.shape[0]), (*wide, down)
        rows, *choices = (a.reshape(-1, a.shape[-1]) for a in (x, chosen, weights))
        fits = partial(thin_experts_implementation, implementation=layout.other_kernels)
        if is_swiglu and fits(rows, matrices).name != "xla":
            out = thin_experts(rows, choices[0], choices[1], matrices).reshape(x.shape)
        else:
            out = by_expert(x, chosen, weights, down, *wide)
        return jax.lax.psum(out, split.axes) if split.axes else out

    def by_expert(x: Array, chosen: Array, weights: Array, down: Matrix, *wide: Matrix) -> Array:
        held = down.shape[0]
        order = jnp.argsort(chosen.ravel())
        sizes = (chosen.reshape(-1, 1) == jnp.arange(held)).sum(axis=0)
        matmul = partial(grouped_matmul, group_sizes=sizes, implementation=layout.other_kernels)
        rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
        rows = matmul(expand(rows, chosen.ravel()[order], matmul, *wide), down)
        rows = rows[jnp.argsort(order)].reshape(*chosen.shape, -1)
        if split.whole:  # Other ranks' rows came last, and were in no group.
            rows = jnp.where(chosen[..., None] < held, rows, 0)
        return (rows * weights[..., None]).sum(axis=-2).astype(x.dtype)

    matrices, specs = zip(
        divided(down, layout.mesh, split.narrow),
        *(divided(matrix, layout.mesh, split.wide) for matrix in wide),
        strict=True,
    )
    run = layout.shard_map(local, (*3 * [layout.rows], *specs), layout.rows)
    return run(x, chosen, weights, *matrices)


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
