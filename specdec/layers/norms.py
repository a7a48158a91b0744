"""Normalisation, computed in float32 whatever the model's type."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float


class RMSNorm(nnx.Module):
    offset = 0.0
    """Is added to the weight."""

    def __init__(self, width: int, eps: float, *, dtype: DTypeLike):
        self.eps = eps
        self.weight = nnx.Param(jnp.full(width, 1 - self.offset, dtype))

    @property
    def gain(self) -> Array:
        weight = self.weight[...]
        return self.offset + weight.astype(jnp.float32) if self.offset else weight

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.gain).astype(x.dtype)


class CentredNorm(RMSNorm):
    offset = 1.0


def rms_norm_kind(centred: bool) -> type[RMSNorm]:
    return CentredNorm if centred else RMSNorm


def recentred[M](model: M) -> M:
    """Takes the weights that a new model's norms were given for their gains. Compiles nothing."""
    for _, node in nnx.iter_graph(model):
        if isinstance(node, CentredNorm):
            gain = np.asarray(node.weight.get_value())
            node.weight.set_value(jax.device_put((gain - node.offset).astype(gain.dtype)))
    return model


class LayerNorm(RMSNorm):
    def __init__(self, width: int, eps: float, *, dtype: DTypeLike):
        super().__init__(width, eps, dtype=dtype)
        self.bias = nnx.Param(jnp.zeros(width, dtype))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(axis=-1, keepdims=True)
        return (super().__call__(centred) + self.bias[...]).astype(x.dtype)
