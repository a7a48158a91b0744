import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import grouped_matmul
from tests.kernels.backends import each_backend, pretend_device

SIZES = {"few rows": [0, 3, 0, 9, 1], "tile edges": [130, 0, 127, 1, 65]}


def problem(sizes, dtype, inputs=384):
    """The matrices of empty groups are NaN, so reading one shows."""
    rng, sizes = np.random.default_rng(0), np.array(sizes, np.int32)
    rows = rng.normal(size=(sizes.sum(), inputs)).astype(dtype)
    matrices = rng.normal(size=(len(sizes), 256, inputs)).astype(dtype)
    matrices[sizes == 0] = np.nan
    return rows, matrices, sizes


@each_backend()
@pytest.mark.parametrize("sizes", SIZES)
def test_each_run_of_rows_meets_its_own_matrix(backend, sizes):
    rows, matrices, sizes = problem(SIZES[sizes], backend.dtype)
    with backend.context():
        found = grouped_matmul(
            *map(jnp.asarray, (rows, matrices, sizes)), implementation=backend.implementation
        )
    runs = np.split(rows.astype(float), sizes.cumsum()[:-1])
    expected = np.concatenate(
        [run @ m.astype(float).T for run, m in zip(runs, matrices, strict=True)]
    )
    error = np.linalg.norm(np.asarray(found, float) - expected, axis=1) / np.linalg.norm(
        expected, axis=1
    )
    assert error.max() < backend.tolerance


def test_gradients_equal_those_of_the_plain_product():
    rows, matrices, sizes = problem([2, 5, 1], np.float32, inputs=8)
    group = np.repeat(np.arange(3), sizes)
    ours = jax.grad(lambda x, w: jnp.sin(grouped_matmul(x, w, sizes)).sum(), (0, 1))
    plain = jax.grad(lambda x, w: jnp.sin((x[:, None] * w[group]).sum(-1)).sum(), (0, 1))
    with jax.default_matmul_precision("highest"):
        for a, b in zip(jax.jit(ours)(rows, matrices), jax.jit(plain)(rows, matrices), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-3)


@pytest.mark.parametrize("sizes", SIZES)
def test_the_kernel_lowers_for_cuda(sizes):
    with pretend_device():
        traced = jax.jit(grouped_matmul).trace(*problem(SIZES[sizes], jnp.bfloat16))
        assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
