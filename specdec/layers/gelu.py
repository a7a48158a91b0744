"""Feed-forward blocks whose gate is GELU, in its tanh form. Their weights are SwiGLU's."""

from functools import partial

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specdec.layers.linear import Linear, project_each, project_onto
from specdec.layers.moe import Experts
from specdec.parallel.layout import Layout


class GeluMLP(nnx.Module):
    def __init__(self, width: int, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        linear = partial(Linear, rngs=rngs, dtype=dtype)
        self.gate_proj, self.up_proj = linear(hidden, width), linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def __call__(self, x: Float[Array, "... hidden"], layout: Layout) -> Float[Array, "... hidden"]:
        gate, up = project_each(x, layout, self.gate_proj, self.up_proj)
        return project_onto(None, jax.nn.gelu(gate) * up, layout, self.down_proj)


class GeluExperts(Experts):
    activation = staticmethod(jax.nn.gelu)
