"""Feed-forward blocks whose gate is GELU, in its tanh form. Their weights are SwiGLU's."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import grouped_matmul
from specdec.layers.linear import Linear, project_each
from specdec.layers.moe import Experts
from specdec.parallel.layout import Layout


class GeluMLP(nnx.Module):
    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        linear = partial(Linear, rngs=rngs, dtype=dtype)
        self.gate_proj, self.up_proj = linear(hidden, width), linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def __call__(self, x: Float[Array, "... hidden"], layout: Layout) -> Float[Array, "... hidden"]:
        gate, up = project_each(x, layout, self.gate_proj, self.up_proj)
        return project_each(jax.nn.gelu(gate) * up, layout, self.down_proj)[0]


class GeluExperts(Experts):
    def __call__(
        self,
        x: Float[Array, "batch rows hidden"],
        chosen: Int[Array, "batch rows chosen"],
        weights: Float[Array, "batch rows chosen"],
        layout: Layout,
    ) -> Float[Array, "batch rows hidden"]:
        tp = layout.axis("tp", dividing=self.gate_proj.shape[1])

        def local(x: Array, chosen: Array, weights: Array, *matrices: Array) -> Array:
            gate, up, down = matrices
            order = jnp.argsort(chosen.ravel())
            sizes = (chosen.reshape(-1, 1) == jnp.arange(len(gate))).sum(axis=0)
            matmul = partial(grouped_matmul, group_sizes=sizes, implementation=layout.other_kernels)
            rows = x.reshape(-1, x.shape[-1])[order // chosen.shape[-1]]
            rows = matmul(jax.nn.gelu(matmul(rows, gate)) * matmul(rows, up), down)
            rows = rows[jnp.argsort(order)].reshape(*chosen.shape, -1)
            out = (rows * weights[..., None]).sum(axis=-2).astype(x.dtype)
            return jax.lax.psum(out, tp) if tp else out

        rows, wide, narrow = layout.rows, P(None, tp), P(None, None, tp)
        run = layout.shard_map(local, (rows, rows, rows, wide, wide, narrow), rows)
        return run(x, chosen, weights, self.gate_proj[...], self.up_proj[...], self.down_proj[...])
