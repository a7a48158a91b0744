import jax.numpy as jnp
import numpy as np

from pallas_kernels import merge


def test_lse_is_a_natural_logarithm():
    """Read as base 2, these would give 2.727."""
    out, lse = merge(jnp.array([[0.0], [4.0]]), jnp.log(jnp.array([1.0, 3.0])))
    np.testing.assert_allclose([out[0], lse], [3.0, np.log(4.0)], rtol=1e-6)


def test_an_empty_part_cannot_leak_nan():
    out, lse = merge(jnp.array([[jnp.nan], [2.0], [jnp.inf]]), jnp.array([-jnp.inf, 5.0, -jnp.inf]))
    assert (out[0], lse) == (2.0, 5.0)


def test_a_row_empty_in_every_part():
    out, lse = merge(jnp.full((4, 3), jnp.nan, jnp.bfloat16), jnp.full(4, -jnp.inf))
    assert (out.dtype, out.tolist(), lse) == (jnp.bfloat16, [0, 0, 0], -jnp.inf)


def test_large_scores_do_not_overflow():
    out, lse = merge(jnp.array([[1.0], [3.0]]), jnp.array([1000.0, 1000.0]))
    np.testing.assert_allclose([out[0], lse], [2.0, 1000 + np.log(2.0)], rtol=1e-6)
