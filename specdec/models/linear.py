"""Matrices as checkpoints store them: `[out, in]`, under the name `weight`."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import target_device
from pallas_kernels.products import einsum

_FEW_ROWS = 48


def project(
    x: Float[Array, "... inputs"],
    weight: Float[Array, "out inputs"],
    dtype: DTypeLike | None = None,
) -> Float[Array, "... out"]:
    x, count = x.astype(weight.dtype), math.prod(x.shape[:-1])
    if count > _FEW_ROWS or target_device().platform != "cpu":
        return einsum("...i,oi->...o", x, weight, dtype)
    # A CPU repacks a product's right operand, which for a few rows costs more than the product.
    # So the weight goes on the left, against whole vectors of rows, and the barrier keeps it there.
    rows = jnp.pad(x.reshape(count, -1), ((0, -count % 8 if count > 4 else 0), (0, 0)))
    out = jax.lax.optimization_barrier(einsum("oi,ri->or", weight, rows, dtype))
    return out.T[:count].reshape(*x.shape[:-1], -1)


def random_matrix(shape: tuple[int, ...], rngs: nnx.Rngs, dtype: DTypeLike) -> nnx.Param:
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, dtype))


class Linear(nnx.Module):
    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = False, rngs: nnx.Rngs, dtype: DTypeLike
    ):
        self.weight = random_matrix((outputs, inputs), rngs, dtype)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]


class Embedding(nnx.Module):
    def __init__(self, vocab_size: int, hidden: int, *, rngs: nnx.Rngs, dtype: DTypeLike):
        self.weight = random_matrix((vocab_size, hidden), rngs, dtype)

    def __call__(self, tokens: Int[Array, "..."]) -> Float[Array, "... hidden"]:
        return jnp.take(self.weight[...], tokens, axis=0, mode="clip")
