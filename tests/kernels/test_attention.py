"""One suite for every back end of paged MLA and paged GQA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels.gqa import gpu as gqa_gpu
from tests.kernels import backends
from tests.kernels.backends import BACKENDS, DENSE_BACKENDS, rows_of
from tests.kernels.problems import FP8, QWEN3, SMOLLM2, Heads, causal, make_problem, mla

each_backend = functools.partial(backends.each_backend, among=DENSE_BACKENDS)
both_operations = pytest.mark.parametrize("shape", [mla(16), SMOLLM2], ids=str)


def interpreted(backend):
    return backend.interpreted


def compiled(backend):
    return not backend.interpreted


def accelerated(backend):
    return compiled(backend) and backend.implementation != "xla"


def not_float32(backend):
    return backend.dtype != jnp.float32


def cases(*rows):
    """Runs each `(*values, names)` on accelerators, and on the CPU's back ends that are named.

    A program takes the CPU seconds to compile, so a back end gets only what is new to it.
    """
    return [
        pytest.param(
            *row.values,
            *values,
            id="-".join(map(str, [*values, row.id])).replace(" ", ""),
            marks=row.marks,
        )
        for *values, names in rows
        for row in rows_of(among=DENSE_BACKENDS, slow=not_float32)
        if accelerated(*row.values) or row.id.removesuffix("-interpreter") in names.split()
    ]


# An interpreted GPU kernel takes a second a call, and these share their shapes and one compilation.
LIMITS = {
    "around_page_edges": [[127, 128, 129], [61, 62, 63]],
    "a_full_table_and_any_order": [[510, 511, 512], [64, 0, 17]],
    "a_padded_request": [[0, 0, 0], [1, 200, 65]],
}
ANY_ORDER = [[300, 0, 70], [1, 200, 65]]


@each_backend(slow=lambda backend: backend.implementation == "mosaic_mma")
@both_operations
@pytest.mark.parametrize("case", LIMITS)
def test_matches_float64(backend, shape, case):
    make_problem(shape, LIMITS[case], backend.dtype).check(backend)


@each_backend(only=compiled)
@both_operations
def test_no_keys_at_all(backend, shape):
    make_problem(shape, np.zeros((2, 3)), backend.dtype).check(backend)


@each_backend(slow=interpreted)
@both_operations
def test_nan_in_a_key_reaches_the_queries_that_see_it_and_no_others(backend, shape):
    problem = make_problem(shape, [[447, 448, 449], [17, 18, 19]], backend.dtype)
    for request, position in enumerate([447, 18]):
        page, slot = divmod(position, 64)
        problem.pools[0][problem.table[request, page], slot, shape.value_width :] = np.nan
    with backend.context():
        out, _ = problem.attend(*problem.arguments, backend.implementation)
    spoilt = np.isnan(np.asarray(out, np.float32)).mean(axis=(2, 3))
    assert spoilt.tolist() == [[0, 1, 1], [0, 0, 1]]


@each_backend(slow=interpreted)
def test_windows_that_slide_or_are_disjoint_or_empty(backend):
    starts = [[130, 131, 132], [64, 300, 0], [70, 9, 5]]
    limits = [[330, 331, 332], [128, 301, 0], [70, 3, 5]]
    make_problem(Heads(6, 2, 64), limits, backend.dtype, starts=starts).check(backend)


@pytest.mark.parametrize(
    ("backend", "shape", "queries", "lengths"),
    cases(
        (mla(16), 6, [513, 5], ""),
        (mla(16), 2, [70, 0, 3, 400, 64, 129, 1, 200], "gpu tpu xla-bfloat16"),
        (mla(20), 1, [700], "gpu"),
        (mla(20), 17, [130, 30], "gpu tpu xla-float32"),
        (mla(64), 2, [333], ""),
        (mla(128), 2, [65, 190], "gpu tpu"),
        (SMOLLM2, 1, [700], "xla-float32"),
        (SMOLLM2, 64, [64, 200], "tpu"),
        (QWEN3, 1, [1900], "tpu xla-bfloat16"),
        (QWEN3, 17, [150], "xla-float32"),
        (Heads(4, 4, 128), 5, [70, 300], "gpu tpu"),
        (Heads(7, 1, 128), 10, [600], "gpu mma"),
        (Heads(96, 1, 64), 2, [130], "gpu tpu"),
        (Heads(4, 2, 256), 3, [300], "gpu tpu"),
    ),
)
def test_heads_and_queries(backend, shape, queries, lengths):
    make_problem(shape, causal(lengths, queries), backend.dtype, max_pages=32).check(backend)


@pytest.mark.parametrize(
    ("backend", "shape", "queries", "window"),
    cases(
        (Heads(5, 1, 64), 2, 700, "gpu"),
        (Heads(2, 1, 128), 1, None, "mma"),
        (Heads(16, 2, 256), 9, None, ""),
        (QWEN3, 4, None, ""),
        (mla(16), 3, None, ""),
    ),
)
def test_one_long_request_among_short_ones(backend, shape, queries, window):
    """The table is wide, so the work is planned."""
    limits = causal([70, 900, 0] if backend.interpreted else [70, 9000, 0, 2000, 5], queries)
    starts = None if window is None else np.maximum(limits - window, 0)
    options = {"starts": starts, "max_pages": 1024, "pages": 200}
    make_problem(shape, limits, backend.dtype, **options).check(backend)


@pytest.mark.parametrize(
    ("backend", "shape", "queries"),
    cases(
        (Heads(10, 2, 128), 5, "gpu mma tpu xla-bfloat16"),
        (Heads(4, 1, 64), 1, ""),
        (Heads(8, 1, 256), 2, ""),
        (mla(16), 1, "mma tpu xla-float32"),
        (mla(16), 4, "gpu"),
        (mla(128), 2, ""),
    ),
)
def test_fp8_cache(backend, shape, queries):
    """Among the numbers are the type's largest and smallest."""
    limits = causal(
        [900, 70, 0, *range(1, 400, 3)] if accelerated(backend) else [600, 70, 0], queries
    )
    starts = None if shape.value_width else limits // 3
    problem = make_problem(shape, limits, backend.dtype, cache=FP8, starts=starts, max_pages=15)
    problem.pools[-1][problem.table[1, 0], 40, :2] = -448, 2**-9
    problem.q[..., 0] /= 64
    problem.check(backend)


@each_backend(only=lambda backend: backend.implementation == "mosaic_mma", slow=interpreted)
@pytest.mark.parametrize(
    "shape", [Heads(6, 2, 512), Heads(10, 1, 192), Heads(4, 1, 320, 256)], ids=str
)
def test_widths_that_the_hopper_kernels_lack(backend, shape):
    make_problem(shape, causal([100], 2), backend.dtype, max_pages=4).check(backend)


@pytest.mark.parametrize(
    ("backend", "shape", "queries", "batch"),
    cases(
        (mla(16), 1, 300, ""),
        (mla(128), 17, 2, "xla-bfloat16"),
        (mla(16), 64, 5, ""),
        (SMOLLM2, 1, 1024, ""),
        (QWEN3, 64, 9, "xla-bfloat16"),
    ),
)
def test_more_work_than_multiprocessors(backend, shape, queries, batch):
    lengths = np.random.default_rng(1).integers(0, 320, batch)
    make_problem(shape, causal(lengths, queries), backend.dtype, max_pages=5).check(backend)


@pytest.mark.slow
@each_backend(only=lambda backend: compiled(backend) and backend.implementation != "mosaic_tpu")
@both_operations
def test_float16(backend, shape):
    problem = make_problem(shape, ANY_ORDER, jnp.float16)
    problem.check_result(problem.attend(*problem.arguments, backend.implementation), 1e-3)


@pytest.mark.parametrize(
    ("backend", "shape", "queries"),
    cases(
        (Heads(2, 1, 64), 1, "xla-float32 xla-bfloat16"),
        (SMOLLM2, 4, ""),
        (mla(16), 1, ""),
        (mla(16), 4, ""),
    ),
)
def test_positions_past_int16(backend, shape, queries):
    short = [5, 64, 70, 9, 130] if accelerated(backend) else []
    limits = causal([32_767, 32_768, 40_000, *short], queries)
    problem = make_problem(shape, limits, backend.dtype, max_pages=625, pages=1700)
    # One early key decides the first head's output, and a wrapped position would hide it.
    for b in range(3):
        problem.pools[0][problem.table[b, 0], 3, : shape.width] = problem.q[b, -1, 0]
    problem.check(backend)


@each_backend(only=compiled)
@both_operations
def test_pool_past_4_gib(backend, shape):
    if jax.default_backend() == "cpu":
        pytest.skip("needs an accelerator's memory")
    problem = make_problem(shape, ANY_ORDER, backend.dtype)
    low_pages = 2**31 // problem.pools[0][0].size + 1
    pools = [jnp.pad(pool, ((low_pages, 0), (0, 0), (0, 0))) for pool in problem.pools]
    result = problem.attend(
        problem.q, pools, problem.table + low_pages, problem.limits, None, backend.implementation
    )
    problem.check_result(result, backend.tolerance)


@pytest.mark.slow
@each_backend(only=lambda backend: backend.implementation == "mosaic_gpu" and backend.interpreted)
def test_splits_too_many_for_clusters_merge_in_a_second_kernel(backend, monkeypatch):
    monkeypatch.setattr(gqa_gpu, "_MOST_CLUSTERED", 0)
    make_problem(Heads(5, 1, 64), [[700, 0, 70]], backend.dtype, max_pages=16).check(backend)


@each_backend(slow=interpreted)
@both_operations
def test_ranks_merge_to_one_device_though_some_have_no_keys(backend, shape):
    """Two ranks hold three pages each of every request."""
    problem = make_problem(shape, [[1, 1, 0], [127, 129, 300]], backend.dtype)
    with backend.context():
        parts = [
            problem.attend(
                problem.q,
                problem.pools,
                np.roll(problem.table, -3 * rank, axis=1),
                np.clip(problem.limits - 192 * rank, 0, 192),
                None,
                backend.implementation,
            )
            for rank in range(2)
        ]
    outs, lses = map(jnp.stack, zip(*parts, strict=True))
    problem.check_result(pallas_kernels.merge(outs, lses), backend.tolerance)


@each_backend(only=compiled, slow=not_float32)
@both_operations
def test_inside_shard_map_and_while_loop(backend, shape):
    problem = make_problem(shape, ANY_ORDER, backend.dtype)
    mesh = jax.make_mesh((1,), ("rank",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("rank"), jax.P()), out_specs=jax.P("rank"))
    def run(q, pools, turns):
        def attend(limits):
            return problem.attend(q, pools, problem.table, limits, None, backend.implementation)

        def turn(i, _):
            return attend(jnp.minimum(problem.limits, 100 * (i + 1)))

        return jax.lax.fori_loop(0, turns, turn, attend(0 * problem.limits))

    problem.check_result(jax.jit(run)(problem.q, problem.pools, 3), backend.tolerance)


@pytest.mark.parametrize("shape", [Heads(3, 1, 24, 16), Heads(6, 2, 10)], ids=str)
@pytest.mark.parametrize("page_size", [1, 16, 200])
def test_reference_takes_any_shape(shape, page_size):
    limits, starts = [[300, 0, 140], [1, 2, 3]], [[131, 0, 139], [0, 0, 2]]
    max_pages = -(-300 // page_size)
    make_problem(
        shape, limits, jnp.float32, starts=starts, page_size=page_size, max_pages=max_pages
    ).check(BACKENDS["xla-float32"])
