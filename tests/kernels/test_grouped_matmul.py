from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import grouped_matmul
from tests.kernels.backends import each_backend, pretend_device
from tests.kernels.quantized_cases import random_matrix, takes_quantized
from tests.kernels.streaming_model import running

SIZES = {"few rows": [0, 3, 0, 9, 1], "tile edges": [130, 0, 127, 1, 65]}
# Sizes, outputs and inputs for the streaming kernel, in tiles of 16, 32 and 128 rows.
STREAMED = {
    "nvfp4": ([0, 3, 0, 14, 1], 72, 1040),
    "int4 zeros": ([1, 0, 30], 40, 160),
    "fp8 block": ([140, 9], 64, 384),
    "16 bits": ([0, 2, 1], 72, 128),
}


def problem(sizes, dtype, inputs=384):
    """The matrices of empty groups are NaN, so reading one shows."""
    rng, sizes = np.random.default_rng(0), np.array(sizes, np.int32)
    rows = rng.normal(size=(sizes.sum(), inputs)).astype(dtype)
    matrices = rng.normal(size=(len(sizes), 256, inputs)).astype(dtype)
    matrices[sizes == 0] = np.nan
    return rows, matrices, sizes


def streamed_problem(name, dtype):
    rng, (sizes, *shape) = np.random.default_rng(0), STREAMED[name]
    matrices, weights = random_matrix(name, (len(sizes), *shape), rng, dtype)
    rows = rng.normal(size=(sum(sizes), shape[1])).astype(dtype)
    return rows, matrices, np.array(sizes, np.int32), weights


@each_backend()
@pytest.mark.parametrize("sizes", SIZES)
def test_each_run_of_rows_meets_its_own_matrix(backend, sizes):
    rows, matrices, sizes = problem(SIZES[sizes], backend.dtype)
    with backend.context():
        found = grouped_matmul(
            *map(jnp.asarray, (rows, matrices, sizes)), implementation=backend.implementation
        )
    assert_close(found, rows, matrices, sizes, backend)


@each_backend(only=takes_quantized)
@pytest.mark.parametrize("name", STREAMED)
def test_quantised_matrices_and_odd_widths(backend, name):
    rows, matrices, sizes, weights = streamed_problem(name, backend.dtype)
    multiply = partial(grouped_matmul, implementation=backend.implementation)
    with running(backend):
        found = jax.jit(multiply)(rows, matrices, sizes)
    assert_close(found, rows, weights, sizes, backend)


def assert_close(found, rows, matrices, sizes, backend):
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


def test_gradients_pass_through_quantised_matrices():
    rows, matrices, sizes, weights = streamed_problem("int4 zeros", np.float32)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(jax.grad(lambda *x: grouped_matmul(*x).sum()))(rows, matrices, sizes)
    np.testing.assert_allclose(found, np.repeat(weights.sum(axis=1), sizes, axis=0), atol=1e-4)


@pytest.mark.parametrize("name", [*SIZES, *STREAMED])
def test_the_kernel_lowers_for_cuda(name):
    dtype = jnp.bfloat16
    arrays = problem(SIZES[name], dtype) if name in SIZES else streamed_problem(name, dtype)[:3]
    with pretend_device():
        traced = jax.jit(grouped_matmul).trace(*arrays)
        assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
