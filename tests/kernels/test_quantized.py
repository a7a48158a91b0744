import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import QuantizedMatrix, quantize, thin_matmul
from pallas_kernels.quantized import code_values
from pallas_kernels.streaming import unpacking
from tests.kernels.backends import each_backend
from tests.kernels.quantized_cases import E2M1, E4M3, FORMATS, random_matrix

dequantize = jax.jit(QuantizedMatrix.dequantize)


@pytest.mark.parametrize("name", FORMATS)
def test_dequantising_is_exact(name):
    matrix, weights = random_matrix(name, (2, 130, 200), np.random.default_rng(0))
    assert matrix.shape == weights.shape
    np.testing.assert_array_equal(dequantize(matrix), weights.astype(np.float32))


@pytest.mark.parametrize(
    ("scheme", "bits", "error"),
    [
        ("fp8", 8.13, 0.03),
        ("fp8_block", 8.13, 0.03),
        ("int4", 4.13, 0.12),
        ("mxfp4", 4.25, 0.12),
        ("nvfp4", 4.63, 0.1),
    ],
)
def test_quantising_keeps_rows_of_any_size(scheme, bits, error):
    sizes = np.array([0, 1e-6, 1, 1e4])[:, None, None]
    weights = np.float32(sizes * np.random.default_rng(0).normal(size=(4, 16, 256)))
    matrix = quantize(weights, scheme)
    assert 8 * sum(x.nbytes for x in jax.tree.leaves(matrix)) <= bits * weights.size
    lost = np.linalg.norm(dequantize(matrix) - weights, axis=(1, 2))
    assert (lost <= error * np.linalg.norm(weights, axis=(1, 2))).all()


def test_an_unknown_scheme_and_misshapen_scales_are_refused():
    with pytest.raises(ValueError, match="not 'awq'"):
        quantize(np.ones((8, 32)), "awq")
    with pytest.raises(AssertionError, match="shape"):
        QuantizedMatrix.int4(np.ones((8, 32), np.uint8), np.ones((2, 8), np.float32), 32)


@each_backend(
    only=lambda backend: backend.implementation == "mosaic_gpu" and not backend.interpreted
)
def test_the_kernel_widens_every_code_exactly(backend):
    codes = np.random.default_rng(0).integers(256, size=(256, 64), dtype=np.uint8)
    fp8 = np.where(codes & 127 == 127, 0, codes).view(E4M3)
    nibbles = codes & 15
    packed, ones = nibbles[:, ::2] | nibbles[:, 1::2] << 4, np.ones((256, 2))
    for matrix, weights in [
        (QuantizedMatrix.fp8(fp8, 1.0), fp8),
        (QuantizedMatrix.int4(packed, jnp.bfloat16(ones), 32), nibbles - 8.0),
        (QuantizedMatrix.mxfp4(packed, np.uint8(127 * ones)), E2M1[nibbles]),
    ]:
        rows = jnp.eye(64, dtype=backend.dtype)
        found = thin_matmul(rows, [matrix], implementation=backend.implementation)
        np.testing.assert_array_equal(np.float32(found).T, np.float32(weights))


def run_ptx(code, words):
    """The pairs of bfloat16 that a snippet of `unpacking` makes, with NumPy as the GPU."""

    def halves(x):
        return np.full(words.shape, x, np.uint32).view(jnp.bfloat16)

    operations = {
        "mov.b32": lambda a: a,
        "shl.b32": np.left_shift,
        "shr.b32": np.right_shift,
        "and.b32": np.bitwise_and,
        "lop3.b32": lambda a, b, c, table: {0xEA: a & b | c}[table],
        "mul.lo.u32": np.multiply,
        "mul.rn.bf16x2": lambda a, b: (halves(a) * halves(b)).view(np.uint32),
    }
    registers = {"$1": words}
    for statement in code.split(";")[:-1]:
        name, target, *sources = statement.replace(",", " ").split()
        values = [registers[x] if x in registers else int(x, 0) for x in sources]
        registers[target] = operations[name](*values)
    return np.float32(halves(registers["$0"]))


@pytest.mark.parametrize("element", unpacking.PAIRS)
def test_the_kernels_instructions_agree_with_xla(element):
    words = np.random.default_rng(0).integers(2**32, size=(1024, 4), dtype=np.uint32)
    found = np.hstack([run_ptx(code, words) for code in unpacking.PAIRS[element]])
    expected = np.asarray(jax.jit(code_values, static_argnums=1)(words.reshape(1, -1), element))
    found -= unpacking.INT4_BIAS if element == "int4" else 0
    np.testing.assert_array_equal(found[~np.isnan(expected)], expected[~np.isnan(expected)])
