"""MLA with heads expanded, against its absorbed form in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.expanded_mla import gpu, tpu
from pallas_kernels.expanded_mla.api import expanded_mla
from tests.kernels.backends import each_backend, pretend_device
from tests.kernels.problems import FP8, Heads, causal, make_problem

NOPE, ROPE, VALUE, RANK = 128, 64, 128, 64


def check(backend, limits, heads, **options):
    problem = make_problem(Heads(heads, 1, RANK + ROPE, RANK), limits, backend.dtype, **options)
    rng = np.random.default_rng(1)
    q = rng.standard_normal((*limits.shape, heads, NOPE + ROPE)).astype(backend.dtype)
    up = (rng.standard_normal((heads, NOPE + VALUE, RANK)) / 16).astype(backend.dtype)
    arguments = q, up, *problem.pools, problem.table, problem.limits
    with backend.context():
        out, lse = expanded_mla(
            *arguments,
            scale=problem.scale,
            value_width=VALUE,
            implementation=backend.implementation,
        )

    q, up = q.astype(float), up.astype(float)
    absorbed = np.einsum("bqhd,hdr->bqhr", q[..., :NOPE], up[:, :NOPE])
    problem.q = np.concatenate([absorbed, q[..., NOPE:]], axis=3)
    latents, expected_lse = problem.expected()
    expected = np.einsum("bqhr,hdr->bqhd", latents, up[:, NOPE:])
    # Keys and values are rounded once more than in the absorbed form.
    tolerance = 2 * backend.tolerance
    assert (out.dtype, lse.dtype) == (backend.dtype, jnp.float32)
    error = np.linalg.norm(np.asarray(out).astype(float) - expected, axis=(2, 3))
    assert (error <= tolerance * np.linalg.norm(expected, axis=(2, 3))).all()
    np.testing.assert_allclose(lse, expected_lse, atol=2 * tolerance)


def backends(only=lambda backend: True):
    return each_backend(only=only, slow=lambda row: row.interpreted)


@backends()
def test_limits_in_any_order_over_several_stretches(backend, monkeypatch):
    monkeypatch.setattr(gpu, "_STRETCH_KEYS", 384)
    monkeypatch.setattr(tpu, "_TILE_QUERIES", 48)
    limits = np.array([np.arange(70) * 37 % 450, np.arange(70) % 3])
    check(backend, limits, heads=2, max_pages=9, cache=FP8)


@backends(only=lambda row: row.implementation != "xla" and not row.interpreted)
def test_a_chunk_of_a_long_prompt(backend):
    check(backend, causal([9000, 200], 300), heads=3, max_pages=150)


def test_lowers_for_cuda():
    floats = [(1, 2048, 16, 192), (16, 256, 512), (1280, 64, 576)]
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in floats]
    shapes += [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(1, 1280), (1, 2048)]]
    attend = jax.jit(lambda *args: expanded_mla(*args, scale=0.1, value_width=128))
    with pretend_device():
        text = attend.trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @mosaic_gpu" in text


def test_a_pool_too_narrow_for_the_rotary_key_is_refused():
    q, up, pool = jnp.zeros((1, 1, 2, 6)), jnp.zeros((2, 8, 5)), jnp.zeros((3, 4, 6))
    paging = jnp.zeros((1, 2), jnp.int32), jnp.zeros((1, 1), jnp.int32)
    with pytest.raises(AssertionError):
        expanded_mla(q, up, pool, *paging, scale=1.0, value_width=4)
