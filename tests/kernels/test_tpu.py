"""What the shared suite leaves out: the TPU kernels' own block edges, page sizes and refusals."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from tests.kernels import test_sparse as sparse
from tests.kernels.backends import BACKENDS, pretend_device
from tests.kernels.problems import SMOLLM2, Heads, causal, make_problem

TPU = BACKENDS["tpu" if jax.default_backend() == "tpu" else "tpu-interpreter"]
FLOAT32 = dataclasses.replace(TPU, dtype=jnp.float32, tolerance=1e-5)
NARROW_MLA = Heads(8, 1, 256, 128)

pytestmark = pytest.mark.skipif(bool(TPU.missing()), reason=TPU.missing() or "")


def test_copies_run_ahead_across_blocks_requests_and_empty_requests():
    """Each core takes every other request, and they differ in the parity of their blocks."""
    limits = causal([1025, 0, 0, 512, 513, 0, 1, 1024], 2)
    starts = np.zeros_like(limits)
    starts[0], starts[7] = (70, 600), (1022, 511)
    make_problem(NARROW_MLA, limits, jnp.bfloat16, starts=starts, max_pages=17).check(TPU)


@pytest.mark.slow
def test_float32_and_small_pages():
    problem = make_problem(SMOLLM2, causal([530, 15], 3), jnp.float32, page_size=16, max_pages=34)
    problem.check(FLOAT32)


@pytest.mark.slow
def test_positions_past_int16():
    limits = causal([32_767, 32_768, 40_000, 5], 2)
    problem = make_problem(NARROW_MLA, limits, jnp.bfloat16, page_size=256, max_pages=157)
    for b in range(3):
        problem.pools[0][problem.table[b, 0], 3] = problem.q[b, -1, 0]
    problem.check(TPU)


@pytest.mark.slow
def test_index_scores_over_several_stretches_and_tiles():
    limits = [[33_000, 32_768, 16_385, 16_384, 1, 0, 1025, 9, 16_383, 70]]
    sparse.test_index_scores(TPU, 8, 520, limits, None)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [TPU, FLOAT32], ids=["bfloat16", "float32"])
def test_sparse_attention_over_several_blocks(backend):
    positions = sparse.random_positions(1, 3, 300, 33_280)
    positions[0, 1] = positions[0, 2, 40:] = positions[0, 0, 250:260] = -1
    positions[0, 0, :2] = 32_768, 33_279
    sparse.check_attention(backend, positions, heads=8, pages=520, width=256, value_width=128)


@pytest.mark.slow
def test_grouped_matmul_over_several_blocks_of_outputs():
    rng, sizes = np.random.default_rng(0), np.array([130, 0, 126, 1, 0, 43, 0], np.int32)
    rows = rng.standard_normal((sizes.sum(), 128)).astype(jnp.bfloat16)
    matrices = rng.standard_normal((len(sizes), 1100, 128)).astype(jnp.bfloat16)
    matrices[sizes == 0] = np.nan
    out = sparse.run(TPU, pallas_kernels.grouped_matmul, rows, matrices, sizes)
    products = rows.astype(float) @ matrices.astype(float).mT
    expected = products[np.arange(len(sizes)).repeat(sizes), np.arange(len(rows))]
    np.testing.assert_allclose(out.astype(float), expected, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "dtype", "page_size", "reason"),
    [
        ("TPU v6 lite", jnp.bfloat16, 64, None),
        ("TPU v4", jnp.bfloat16, 64, "v5 or later"),
        ("TPU7x", jnp.float16, 64, "bfloat16"),
        ("TPU7x", jnp.bfloat16, 24, "page size"),
    ],
)
def test_says_why_it_declines(kind, dtype, page_size, reason):
    q, pool = (jax.ShapeDtypeStruct(s, dtype) for s in ((1, 1, 8, 128), (9, page_size, 128)))
    positions = jax.ShapeDtypeStruct((1, 1, 64), jnp.int32)
    with pretend_device(kind, 1, "tpu"):
        choices = [
            pallas_kernels.mla_implementation(q, pool, value_width=64),
            pallas_kernels.gqa_implementation(q, pool),
            pallas_kernels.index_scores_implementation(q, pool),
            pallas_kernels.sparse_mla_implementation(q, pool, positions, value_width=64),
        ]
    for choice in choices:
        assert choice.name == ("xla" if reason else "mosaic_tpu")
        assert not reason or reason in choice.declined["mosaic_tpu"]
