"""Index scores, top-k and sparse MLA: one suite for every back end, against NumPy in float64."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import paged_index_scores, sparse_mla, top_k_positions
from tests.kernels.backends import BACKENDS, each_backend, pretend_device
from tests.kernels.problems import FP8
from tests.kernels.thread_models import modelled_threads

# The back ends that have each operation.
SCORES = {"xla", "mosaic_gpu", "mosaic_tpu"}
TOP_K = {"xla", "mosaic_gpu"}
ATTENTION = {"xla", "mosaic_gpu", "mosaic_tpu"}


def backends(names, *, slow=True):
    """`slow` leaves the GPU interpreter out of the default run."""
    return each_backend(
        only=lambda row: row.implementation in names,
        slow=lambda row: slow and row.interpreted and row.implementation == "mosaic_gpu",
    )


# Scores are float32 whatever the model's type, so XLA need not run twice.
compiled_top_k = each_backend(only=lambda row: row in (BACKENDS["xla-float32"], BACKENDS["gpu"]))


def run(backend, operation, *args, **kwargs):
    modelled = backend.interpreted and backend.implementation == "mosaic_gpu"
    with backend.context(), modelled_threads() if modelled else contextlib.nullcontext():
        result = operation(*args, **kwargs, implementation=backend.implementation)
        return jax.tree.map(np.asarray, result)


def paged(rng, wanted, width, dtype, page_size=64):
    """Random keys at the `wanted` `[batch, capacity]` positions of shuffled pages; else NaN."""
    batch, capacity = wanted.shape
    keys = rng.standard_normal((batch, capacity, width), np.float32).astype(dtype)
    keys[~wanted] = np.nan
    table = rng.permutation(batch * capacity // page_size).reshape(batch, -1).astype(np.int32) + 1
    pool = np.full((table.size + 1, page_size, width), np.nan, dtype)
    pool[table] = keys.reshape(batch, -1, page_size, width)
    table[~wanted.reshape(batch, -1, page_size).any(axis=2)] = -1
    return keys.astype(float), pool, table


def assert_close(actual, expected, tolerance):
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    error = np.linalg.norm(actual[finite].astype(float) - expected[finite])
    assert error <= tolerance * np.linalg.norm(expected[finite])


@backends(SCORES)
@pytest.mark.parametrize(
    ("heads", "pages", "limits", "cache"),
    [
        pytest.param(32, 5, [[320], [0], [65]], None, id="decode"),
        pytest.param(64, 6, [[63, 64, 65], [257, 0, 1]], FP8, id="verify_fp8"),
        pytest.param(32, 35, [[2239, 2240, 7, 130, 2049, 0]], None, id="long"),
    ],
)
def test_index_scores(backend, heads, pages, limits, cache):
    rng, limits = np.random.default_rng(0), np.array(limits, np.int32)
    seen = np.arange(pages * 64) < limits[..., None]
    keys, pool, table = paged(rng, seen.any(axis=1), 128, cache or backend.dtype)
    q = rng.standard_normal((*limits.shape, heads, 128)).astype(backend.dtype)
    weights = rng.standard_normal(q.shape[:3], np.float32)

    scores = run(backend, paged_index_scores, q, weights, pool, table, limits)

    products = np.maximum(q.astype(float) @ keys[:, None].swapaxes(2, 3), 0)
    expected = np.where(seen, (weights[..., None] * products).sum(axis=2), -np.inf)
    assert scores.dtype == np.float32
    assert_close(scores, expected, 1e-5)


def best_positions(scores, k, limits):
    expected = np.full((len(scores), k), -1)
    for row, (values, limit) in enumerate(zip(scores, limits, strict=True)):
        order = np.argsort(-values[:limit], kind="stable")[:k]
        order = np.sort(order[values[order] > -np.inf])
        expected[row, : len(order)] = order
    return expected


def awkward_scores(length):
    rng = np.random.default_rng(0)
    normal = rng.standard_normal(length, np.float32)
    rows = [
        normal,
        -np.abs(normal),
        np.round(normal),  # Many ties, and both zeros.
        np.where(normal > 0, 0.0, -0.0),
        np.arange(length),
        1 + rng.integers(0, 300, length) * 2.0**-23,  # Only the last bits differ.
        normal * 10.0 ** rng.integers(-30, 30, length),
        rng.choice([np.nan, -np.nan, -np.inf, np.inf, 1, -3e38], length),
        np.where(normal > 2.5, normal, -np.inf),
        np.full(length, -np.inf),
    ]
    return np.array(rows, np.float32)


@compiled_top_k
@pytest.mark.parametrize(("length", "k"), [(1024, 128), (9216, 2048), (192, 256), (67, 4)])
def test_top_k_is_exact_and_ties_go_to_the_lower_position(backend, length, k):
    scores = awkward_scores(length)
    expected = best_positions(scores, k, [length] * len(scores))
    np.testing.assert_array_equal(run(backend, top_k_positions, scores, k), expected)


@compiled_top_k
@pytest.mark.parametrize("length", [81_920, 300_001])
def test_top_k_of_long_rows(backend, length):
    scores = awkward_scores(length)
    limits = np.array([length - 3, 16_384, 16_385, *[length] * 7], np.int32)
    positions = run(backend, top_k_positions, scores, 2048, limits=limits)
    np.testing.assert_array_equal(positions, best_positions(scores, 2048, limits))


@compiled_top_k
@pytest.mark.parametrize("longest", [2304, 2305, 9216])
def test_top_k_ignores_what_follows_a_limit(backend, longest):
    scores = awkward_scores(9216)[[0, 2, 4, 4, 0, 0]]
    limits = np.array([0, 1500, longest, 127, 128, 129], np.int32)
    positions = run(backend, top_k_positions, scores[None], 128, limits=limits[None])
    np.testing.assert_array_equal(positions[0], best_positions(scores, 128, limits))


@backends(TOP_K)
def test_top_k_of_a_few_short_rows(backend):
    """All that the interpreter has time for: ties and NaN among many groups, and a row of few."""
    scores, limits = awkward_scores(1024)[[2, 7, 5]], np.array([1021, 1024, 90], np.int32)
    positions = run(backend, top_k_positions, scores, 32, limits=limits)
    np.testing.assert_array_equal(positions, best_positions(scores, 32, limits))


def check_attention(backend, positions, heads, pages, width=576, value_width=512, cache=None):
    rng, capacity = np.random.default_rng(1), pages * 64
    wanted = np.array([np.isin(np.arange(capacity), rows) for rows in positions])
    keys, pool, table = paged(rng, wanted, width, cache or backend.dtype)
    q = rng.standard_normal((*positions.shape[:2], heads, width)).astype(backend.dtype)
    options = {"scale": 2 * width**-0.5, "value_width": value_width}

    out, lse = run(backend, sparse_mla, q, pool, table, positions.astype(np.int32), **options)

    expected_out, expected_lse = np.zeros(out.shape), np.full(lse.shape, -np.inf)
    for b, j in np.ndindex(positions.shape[:2]):
        chosen = keys[b, [s for s in positions[b, j] if 0 <= s < capacity]]
        if len(chosen):
            scores = q[b, j].astype(float) @ chosen.T * options["scale"]
            expected_lse[b, j] = np.logaddexp.reduce(scores, axis=1)
            weights = np.exp(scores - expected_lse[b, j, :, None])
            expected_out[b, j] = weights @ chosen[:, :value_width]
    assert (out.dtype, lse.dtype) == (q.dtype, np.float32)
    assert_close(out, expected_out, backend.tolerance)
    assert_close(lse, expected_lse, 1e-5)
    assert not out[np.isinf(expected_lse)].any()


def random_positions(batch, queries, k, capacity):
    rng = np.random.default_rng(2)
    return rng.permuted(np.tile(np.arange(capacity), (batch, queries, 1)), axis=2)[..., :k]


@backends(ATTENTION)
@pytest.mark.parametrize(("batch", "queries", "heads", "k"), [(2, 2, 16, 100), (1, 1, 128, 256)])
def test_attention_sees_the_chosen_positions(backend, batch, queries, heads, k):
    check_attention(backend, random_positions(batch, queries, k, 320), heads, pages=5)


@backends(ATTENTION)
def test_attention_to_an_fp8_cache(backend):
    positions = random_positions(1, 4 if backend.interpreted else 140, 200, 320)
    positions[:, 1:4, 3:] = -1
    check_attention(backend, positions, heads=8, pages=5, cache=FP8)


@pytest.mark.slow
@backends(ATTENTION)
def test_many_tiles_of_uneven_rows(backend):
    positions = random_positions(1, 4 if backend.interpreted else 70, 320, 320)
    positions[:, 1::4, 130:] = positions[:, 2::2, 9:] = -1
    check_attention(backend, positions, heads=8, pages=5)


@backends(ATTENTION, slow=False)
def test_empty_entries_read_nothing(backend):
    positions = np.full((3, 2, 128), -1)
    positions[0, 0, :3] = 18, 4, 7
    positions[0, 1, [5, 70, 127]] = 3, 128, 127  # Holes, and an entry beyond the table.
    positions[1, 0, 0] = 0
    check_attention(backend, positions, heads=16, pages=2)


@backends({"xla"})
def test_many_queries_gather_their_keys_in_blocks(backend):
    positions = random_positions(2, 700, 400, 448)
    positions[:, ::2, 150:] = -1
    check_attention(backend, positions, heads=2, pages=7, width=12, value_width=8)


def test_choosing_every_position_is_dense_attention():
    rng, limits = np.random.default_rng(3), np.array([[19, 20], [0, 3]], np.int32)
    _, pool, table = paged(rng, np.arange(24) < np.array([[20], [3]]), 12, np.float32, page_size=4)
    q = rng.standard_normal((2, 2, 3, 12), np.float32)
    positions = top_k_positions(paged_index_scores(q, q[..., 0], pool, table, limits), 32)
    options = {"scale": 0.3, "value_width": 8}
    sparse = sparse_mla(q, pool, table, positions, **options)
    dense = pallas_kernels.paged_mla(q, pool, table, limits, **options)
    for actual, expected in zip(sparse, dense, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_top_k_does_not_sort():
    text = jax.jit(top_k_positions, static_argnums=1).lower(jnp.zeros((2, 9000)), 64).as_text()
    assert "stablehlo.sort" not in text
    assert "chlo.top_k" not in text


@pytest.mark.parametrize(
    ("batch", "queries", "heads", "index_heads", "pages", "cache"),
    [
        (16, 6, 64, 32, 1280, jnp.bfloat16),
        pytest.param(1, 1, 16, 64, 2560, FP8, marks=pytest.mark.slow),
    ],
)
def test_the_gpu_kernels_lower_for_cuda(batch, queries, heads, index_heads, pages, cache):
    def attend(index_q, weights, q, index_keys, latents, table, limits):
        scores = paged_index_scores(index_q, weights, index_keys, table, limits)
        positions = top_k_positions(scores, 2048, limits=limits)
        return sparse_mla(q, latents, table, positions, scale=0.1, value_width=512)

    rows, pool = (batch, queries), (batch * pages, 64)
    floats = [(*rows, index_heads, 128), (*rows, index_heads), (*rows, heads, 576)]
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in floats]
    shapes += [jax.ShapeDtypeStruct((*pool, width), cache) for width in (128, 576)]
    shapes += [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(batch, pages), rows]]
    with pretend_device():
        text = jax.jit(attend).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    selections = 1 if pages * 64 <= 2**17 else 2
    assert text.count("custom_call @mosaic_gpu") == 2 + selections
