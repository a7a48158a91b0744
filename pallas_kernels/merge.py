"""Combines attention over disjoint sets of keys into attention over their union."""

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float


def merge(
    outs: Float[Array, "parts *rows width"], lses: Float[Array, "parts *rows"]
) -> tuple[Float[Array, "*rows width"], Float[Array, "*rows"]]:
    """Weighs each part's output by its share of the softmax's denominator.

    `lses` are natural logarithms. A part with no keys has lse -inf, and its output is ignored
    whatever it holds. A row that is empty in every part gives output 0 and lse -inf.

    >>> out, lse = merge(jnp.array([[0.0], [4.0]]), jnp.log(jnp.array([1.0, 3.0])))
    >>> round(float(out[0]), 4), round(float(jnp.exp(lse)), 4)
    (3.0, 4.0)
    """
    chex.assert_shape(lses, outs.shape[:-1])
    lses = lses.astype(jnp.float32)
    peak = lses.max(axis=0)
    peak = jnp.where(peak == -jnp.inf, 0.0, peak)
    weights = jnp.exp(lses - peak)[..., None]
    total = weights.sum(axis=0)
    weighted = (weights * jnp.where(weights == 0, 0, outs)).sum(axis=0)
    out = weighted / jnp.where(total == 0, 1.0, total)
    return out.astype(outs.dtype), peak + jnp.log(total[..., 0])
