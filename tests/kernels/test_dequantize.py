from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dequantize
from tests.kernels.backends import each_backend, pretend_device
from tests.kernels.quantized_cases import FORMATS, random_matrix
from tests.kernels.streaming_model import running

SHAPE = 128, 256


@pytest.mark.parametrize("name", FORMATS)
@each_backend(only=lambda backend: backend.implementation == "mosaic_gpu")
def test_the_kernel_gives_xlas_weights_bit_for_bit(backend, name):
    matrix, _ = random_matrix(name, SHAPE, np.random.default_rng(0))
    with running(backend):
        widened = dequantize(matrix, jnp.bfloat16, implementation="mosaic_gpu")
    np.testing.assert_array_equal(widened, jax.jit(lambda x: x.dequantize(jnp.bfloat16))(matrix))


@pytest.mark.parametrize("name", ["fp8 block", "int4 zeros", "nvfp4"])
def test_the_kernel_lowers_for_cuda(name):
    matrix, _ = random_matrix(name, SHAPE, np.random.default_rng(0))
    with pretend_device():
        traced = jax.jit(partial(dequantize, dtype=jnp.bfloat16)).trace(matrix)
        assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
