"""The gated delta rule's three operations, against its recurrence in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from pallas_kernels import delta_prefill, delta_replay, delta_verify, record_choices
from pallas_kernels.gated_delta.operands import CARRIED, ZEROS, Saves, Updates
from tests.kernels.backends import BACKENDS, each_backend, pretend_device

WIDTH, SLOTS = 128, 5

backends = each_backend(
    only=lambda row: row.implementation in ("xla", "mosaic_gpu"),
    slow=lambda row: row.interpreted or (row.implementation, row.dtype) == ("xla", jnp.bfloat16),
)


def make_problem(backend, runs, rows):
    """Keys are alike, so that rows correct each other. One head forgets fast, another hardly."""
    rng, key_heads = np.random.default_rng(0), 1 if backend.interpreted else 2
    heads = 2 * key_heads
    q, k = rng.standard_normal((2, runs, rows, key_heads, WIDTH)) + 2 * rng.standard_normal(WIDTH)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = rng.standard_normal((runs, rows, heads, WIDTH))
    g, beta = rng.random((2, runs, rows, heads), np.float32)
    g *= -np.float32([0.01, 6, 0.3, 0][:heads])
    q, k, v = (x.astype(backend.dtype) for x in (q, k, v))
    states = rng.standard_normal((SLOTS, heads, WIDTH, WIDTH), np.float32)
    states[-1] = np.nan  # which -1 would name
    return q, Updates(k, v, g, beta), states


def advanced(state, q, k, v, g, beta):
    """One row's output, and the state after it."""
    q, k = (x.astype(float).repeat(len(v) // len(x), axis=0) for x in (q, k))
    state = np.exp(g.astype(float))[:, None, None] * state
    u = beta[:, None] * (v.astype(float) - np.einsum("hkv,hk->hv", state, k))
    state = state + k[..., None] * u[:, None]
    return np.einsum("hkv,hk->hv", state, q), state


def in_order(q, updates, states, sources, saves):
    out, states, state = np.zeros(updates.v.shape), states.astype(float), None
    for run, source in enumerate(sources):
        state = {CARRIED: state, ZEROS: np.zeros_like(states[0])}.get(source, states[source])
        for row in range(q.shape[1]):
            out[run, row], state = advanced(state, *(x[run, row] for x in (q, *updates)))
            states[saves.slots[run][(saves.rows[run] == row) & (saves.slots[run] >= 0)]] = state
    return out, states


def assert_close(found, expected, tolerance, axes):
    found = np.asarray(found).astype(float)
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    error, size = (np.nansum(x**2, axis=axes) ** 0.5 for x in (found - expected, expected))
    assert (error <= tolerance * size).all(), np.nanmax(error / size)


@backends
def test_prefill_goes_on_from_zeros_a_slot_the_run_before_and_what_it_saved(backend):
    q, updates, states = make_problem(backend, runs=4, rows=64)
    updates.g[1, 40:] = updates.beta[1, 40:] = 0
    updates.g[3, 50, 0] = np.nan
    sources = np.int32([ZEROS, 0, CARRIED, 1])
    saves = Saves(
        *np.int32([[[20, 63], [0, 39], [0, 63], [49, 50]], [[1, -1], [-1, -1], [-1, 0], [2, 3]]])
    )
    with backend.context():
        found = delta_prefill(
            q, updates, states, sources, saves, implementation=backend.implementation
        )
    out, states = in_order(q, updates, states, sources, saves)
    # The kernel rounds four operands to 16 bits, and 64 like keys' updates mostly cancel.
    assert_close(found[0], out, 4 * backend.tolerance, axes=(1, 3))
    assert_close(found[1], states, 4 * backend.tolerance, axes=(2, 3))


@backends
def test_verification_of_a_chain_and_of_a_tree_with_a_spoilt_branch(backend):
    parents = np.array([range(-1, 10), [-1, 0, 0, 1, 2, 2, 3, 5, 0, 7, 6]])
    q, updates, states = make_problem(backend, *parents.shape)
    updates.g[1, 3] = np.nan
    ancestry, expected = np.tile(np.eye(11, dtype=bool), (2, 1, 1)), np.zeros(updates.v.shape)
    after = [{-1: np.zeros_like(states[0])}, {-1: states[2]}]
    for (run, row), parent in np.ndenumerate(parents):
        ancestry[run, row] |= ancestry[run, max(parent, 0)]
        given = (x[run, row] for x in (q, *updates))
        expected[run, row], after[run][row] = advanced(after[run][parent], *given)
    with backend.context():
        out = delta_verify(
            q,
            updates,
            states,
            np.int32([ZEROS, 2]),
            ancestry,
            implementation=backend.implementation,
        )
    assert out.dtype == backend.dtype
    assert_close(out, expected, 2 * backend.tolerance, axes=(1, 3))


@backends
def test_replay_is_in_float32_and_reads_no_row_past_the_last_that_is_saved(backend):
    q, updates, states = make_problem(backend, runs=3, rows=6)
    updates.v[0, 5] = updates.k[1] = np.nan
    sources = np.int32([0, 1, ZEROS])
    saves = Saves(*np.int32([[[1, 4], [0, 0], [0, 0]], [[0, 2], [-1, -1], [3, -1]]]))
    with backend.context():
        found = delta_replay(updates, states, sources, saves, implementation=backend.implementation)
    assert_close(found, in_order(q, updates, states, sources, saves)[1], 1e-5, axes=(2, 3))


@pytest.mark.parametrize("rows", [6, pytest.param(64, marks=pytest.mark.slow)])
def test_lowers_for_cuda_and_writes_the_pool_in_place(rows):
    def run(states):
        q, v = (jnp.zeros((3, rows, heads, WIDTH), jnp.bfloat16) for heads in (16, 48))
        updates, sources = Updates(q, v, *jnp.zeros((2, 3, rows, 48))), jnp.arange(3)
        saves, ancestry = Saves(*jnp.zeros((2, 3, 2), int)), jnp.ones((3, rows, rows), bool)
        if rows == 64:
            return delta_prefill(q, updates, states, sources, saves)
        out = delta_verify(q, updates, states, sources, ancestry)
        return out, delta_replay(updates, states, sources, saves)

    with pretend_device():
        traced = jax.jit(run).trace(jax.ShapeDtypeStruct((9, 48, WIDTH, WIDTH), jnp.float32))
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    in_place = ["output_operand_alias<" in line for line in lines if "@mosaic_gpu" in line]
    assert in_place == ([True] if rows == 64 else [False, True])


@pytest.mark.parametrize(("check_vma", "name"), [(False, "mosaic_gpu"), (True, "xla")])
def test_a_pool_that_ranks_split(check_vma, name):
    device = AbstractDevice("H200", 132, "gpu")
    mesh = AbstractMesh((2,), ("rank",), (AxisType.Auto,), abstract_device=device)
    _, updates, states = make_problem(BACKENDS["gpu"], runs=2, rows=1)
    route = np.int32([0, 1]), Saves(*np.zeros((2, 2, 1), np.int32))
    specs = {"in_specs": jax.P("rank"), "out_specs": jax.P("rank"), "check_vma": check_vma}
    with jax.sharding.use_abstract_mesh(mesh), record_choices() as choices:
        jax.eval_shape(jax.shard_map(delta_replay, mesh=mesh, **specs), updates, states[:4], *route)
    assert [choice.name for _, choice in choices] == [name]
