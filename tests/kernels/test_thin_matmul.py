import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from pallas_kernels import QuantizedMatrix, quantize, thin_matmul, thin_matmul_implementation
from pallas_kernels.streaming.tiling import choose_tiling
from tests.kernels.backends import each_backend, pretend_device
from tests.kernels.quantized_cases import random_matrix, takes_quantized
from tests.kernels.streaming_model import running

# Rows, inputs, each matrix's outputs, and whether they are gated.
SHAPES = {
    "one row": (1, 64, [64], False),
    "q, k and v": (6, 576, [192, 64, 64], False),
    "rows not in eights, and the ring goes round": (20, 2752, [128], False),
    "outputs not in tiles, and inputs not in steps": (3, 1088, [72, 8], False),
    "gated": (64, 1280, [128, 128], True),
}
# The same, for each format.
QUANTIZED = {
    "fp8 tensor": (1, 1064, [70, 64], False),
    "fp8 channel": (9, 256, [72, 72], True),
    "fp8 block": (64, 1408, [136], False),
    "int4": (8, 2304, [64, 64], True),
    "int4 zeros": (20, 352, [40], False),
    "mxfp4": (2, 736, [64, 16], False),
    "nvfp4": (33, 400, [24, 24], True),
}
# Rows, inputs, outputs, and whether there are two gated matrices.
FUSED = {
    "16 bits": (3, 2112, 72, False),
    "int4": (11, 1056, 64, True),
    "mxfp4": (17, 128, 64, False),
}


def problem(shape, dtype):
    rng, (count, inputs, outputs, gated) = np.random.default_rng(0), SHAPES[shape]
    matrices = [(rng.normal(size=(n, inputs)) * inputs**-0.5).astype(dtype) for n in outputs]
    return rng.normal(size=(count, inputs)).astype(dtype), matrices, gated


def quantized_problem(name, dtype):
    rng, (count, inputs, outputs, gated) = np.random.default_rng(0), QUANTIZED[name]
    matrices, weights = zip(*(random_matrix(name, (n, inputs), rng) for n in outputs), strict=True)
    return rng.normal(size=(count, inputs)).astype(dtype), matrices, weights, gated


def fused_problem(name, dtype):
    rng, (count, inputs, outputs, gated) = np.random.default_rng(0), FUSED[name]
    pairs = [random_matrix(name, (outputs, inputs), rng, dtype) for _ in range(1 + gated)]
    matrices, weights = zip(*pairs, strict=True)
    rows = rng.normal(size=(count, inputs)) * rng.uniform(0.5, 9, (count, 1))
    gains, residual = rng.uniform(-1, 2, inputs), rng.normal(size=(count, outputs))
    return (
        (rows.astype(dtype), matrices, gains.astype(dtype), residual.astype(dtype)),
        weights,
        gated,
    )


def fused(rows, matrices, gains, residual, **options):
    return thin_matmul(
        rows, matrices, norm=(gains, 1.0), residual=residual, ahead=matrices, **options
    )


def product(rows, matrices, gated):
    parts = [rows.astype(float) @ matrix.astype(float).T for matrix in matrices]
    return special.expit(parts[0]) * parts[0] * parts[1] if gated else np.hstack(parts)


def assert_close(found, expected, backend):
    error = np.linalg.norm(np.asarray(found, float) - expected, axis=1)
    assert (error < backend.tolerance * np.linalg.norm(expected, axis=1)).all()


@each_backend(only=lambda backend: backend.implementation != "mosaic_tpu")
@pytest.mark.parametrize("shape", SHAPES)
def test_matches_float64(backend, shape):
    rows, matrices, gated = problem(shape, backend.dtype)
    with running(backend):
        arrays = jax.tree.map(jnp.asarray, (rows, matrices))
        found = thin_matmul(*arrays, gated=gated, implementation=backend.implementation)
    assert_close(found, product(rows, matrices, gated), backend)


@each_backend(only=takes_quantized)
@pytest.mark.parametrize("name", QUANTIZED)
def test_quantised_weights_match_float64(backend, name):
    rows, matrices, weights, gated = quantized_problem(name, backend.dtype)
    multiply = partial(thin_matmul, gated=gated, implementation=backend.implementation)
    with running(backend):
        found = jax.jit(multiply)(rows, matrices)
    assert_close(found, product(rows, weights, gated), backend)


@each_backend(only=takes_quantized)
def test_groups_of_three_runs(backend):
    rng = np.random.default_rng(0)
    packed, scales = rng.integers(256, size=(64, 384), dtype=np.uint8), np.float32(64 * [[1, 9]])
    matrix, rows = QuantizedMatrix.int4(packed, scales, 384), rng.normal(size=(2, 768))
    rows = rows.astype(backend.dtype)
    with running(backend):
        found = jax.jit(partial(thin_matmul, implementation=backend.implementation))(rows, [matrix])
    assert_close(found, product(rows, [np.asarray(matrix.dequantize())], False), backend)


@each_backend(only=lambda backend: backend.implementation != "mosaic_tpu")
def test_a_float32_result_is_not_rounded(backend):
    rows, matrices, _ = problem("one row", backend.dtype)
    with running(backend):
        arrays = jax.tree.map(jnp.asarray, (rows, matrices))
        found = thin_matmul(*arrays, dtype=jnp.float32, implementation=backend.implementation)
    np.testing.assert_allclose(found, product(rows, matrices, False), atol=1e-5)


@each_backend(only=takes_quantized)
@pytest.mark.parametrize("name", FUSED)
def test_norm_and_residual(backend, name):
    operands, weights, gated = fused_problem(name, backend.dtype)
    offset = 0.0 if name == "16 bits" else 1.0
    options = {"gated": gated, "norm_offset": offset, "implementation": backend.implementation}
    with running(backend):
        found = jax.jit(partial(fused, **options))(*operands)
    rows, _, gains, residual = operands
    rows = rows.astype(float) / np.sqrt(np.mean(rows.astype(float) ** 2, axis=1, keepdims=True) + 1)
    expected = product(rows * (offset + gains.astype(float)), weights, gated)
    expected += residual.astype(float)
    assert_close(found, expected, backend)


def test_a_cpu_widens_a_tile_at_a_time_and_the_last_may_overhang():
    rng = np.random.default_rng(0)
    matrix, weights = random_matrix("nvfp4", (1030, 2048), rng)
    rows = rng.standard_normal((3, 2048), np.float32)
    compiled = jax.jit(partial(thin_matmul, implementation="xla")).lower(rows, [matrix]).compile()
    np.testing.assert_allclose(compiled(rows, [matrix]), rows @ weights.T, atol=1e-4)
    if jax.default_backend() == "cpu":
        assert compiled.memory_analysis().temp_size_in_bytes < 4 * weights.size / 2


def test_xla_widens_one_matrix_at_a_time():
    matrix = jax.eval_shape(partial(quantize, scheme="int4"), np.ones((512, 512), np.float32))

    def steps(x, layers):
        def step(_, x):
            for matrices in layers:
                x = thin_matmul(x, matrices, gated=True, implementation="xla")
            return x

        return jax.lax.fori_loop(0, 5, step, x)

    compiled = jax.jit(steps).lower(np.ones((2, 512), np.float32), 2 * [2 * [matrix]]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * 4 * 512 * 512


@pytest.mark.parametrize("shape", [*SHAPES, *QUANTIZED])
def test_the_kernel_lowers_for_cuda(shape):
    rows, matrices, *_, gated = (problem if shape in SHAPES else quantized_problem)(
        shape, jnp.bfloat16
    )
    with pretend_device():
        traced = jax.jit(partial(thin_matmul, gated=gated)).trace(rows, matrices)
        assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_the_fused_kernel_lowers_for_cuda(offset):
    operands, _, gated = fused_problem("int4", jnp.bfloat16)
    with pretend_device():
        traced = jax.jit(partial(fused, gated=gated, norm_offset=offset)).trace(*operands)
        assert (
            "rsqrt"
            not in traced.lower(lowering_platforms=("cuda",)).as_text().split("@mosaic_gpu")[0]
        )


@pytest.mark.parametrize("name", ["16 bits", "fp8 block", "int4 zeros"])
def test_every_shape_has_a_tiling_that_fits(name):
    matrix = jax.eval_shape(
        lambda: random_matrix(name, (8, 128), np.random.default_rng(0), jnp.bfloat16)[0]
    )
    sizes = [1, 16, 40, 66, 96, 192, 4000], [64, 2048, 28_672], [8, 16, 40, 64], [1, 2]
    for tiles, inputs, height, factors in itertools.product(*sizes):
        rows, normed = jax.ShapeDtypeStruct((height, inputs), jnp.bfloat16), height <= 16
        with pretend_device():
            team, ring = choose_tiling(rows, matrix, tiles, height, factors, normed=normed)
        scratch = ring.scratch(rows, matrix, team.warpgroups, rows if normed else None)
        buffers = (
            scratch["rows"],
            scratch["gains"],
            *scratch["weights"].values(),
            team.scratch(factors + normed, height).get("shares"),
        )
        nbytes = sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in buffers if x)
        assert ring.stages > 0
        assert nbytes + 64 * height * 4 < 226 * 1024


def test_gradients_are_the_references():
    *arrays, gated = problem("gated", jnp.bfloat16)

    def gradients(implementation):
        product = partial(thin_matmul, gated=gated, implementation=implementation)
        return jax.tree.leaves(jax.jit(jax.grad(lambda *x: product(*x).sum(), (0, 1)))(*arrays))

    with pretend_device():
        found = gradients("mosaic_gpu")
    for a, b in zip(found, gradients("xla"), strict=True):
        np.testing.assert_array_equal(a, b)


def test_gradients_pass_through_quantised_weights():
    rows, matrices, weights, _ = quantized_problem("mxfp4", jnp.bfloat16)
    with pretend_device():
        found = jax.jit(jax.grad(lambda x, w: thin_matmul(x, w).sum()))(rows, matrices)
    np.testing.assert_allclose(np.float32(found[0]), np.vstack(weights).sum(axis=0), atol=0.02)


def test_many_rows_and_mixed_or_sharded_matrices_are_left_to_xla():
    rows, matrices, _ = problem("gated", jnp.bfloat16)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("tp",))
    split = jax.device_put(matrices, jax.NamedSharding(mesh, jax.P("tp")))
    with pretend_device():
        assert thin_matmul_implementation(rows, matrices).name == "mosaic_gpu"
        assert "64 rows" in str(thin_matmul_implementation(np.tile(rows, (2, 1)), matrices))
        mixed = [matrices[0], jax.eval_shape(partial(quantize, scheme="fp8"), matrices[1])]
        assert "one format" in str(thin_matmul_implementation(rows, mixed))
        assert "mesh" in str(thin_matmul_implementation(rows, split))
