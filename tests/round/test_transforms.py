"""The round under JAX's own transformations."""

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import specdec
from specdec import Layout, SamplingParams, SpecdecError, State, make_mesh
from tests.helpers import greedy_init, pair, prompts_of, slow_unless
from tests.own import hybrid

MESH = Mesh(np.array(jax.devices()[:2]), ("data",))
PAGES, PARAMS = Layout(page_size=8), SamplingParams(max_new_tokens=12, temperature=1, top_k=5)
PROMPTS = prompts_of(3, 20, 9, 14)


def models_of(name):
    return (hybrid(), specdec.NGram()) if name == "hybrid" else pair(name, layers=2)


def three_rounds(target, drafter, state):
    return specdec.decode(target, drafter, state, 3)[0]


def assert_same_requests(found, expected):
    chex.assert_trees_all_equal(*(jax.device_get((x.tokens, x.lengths)) for x in (found, expected)))


@pytest.mark.parametrize("name", slow_unless(["eagle3"], ["eagle3", "glm_moe_dsa/mtp", "hybrid"]))
def test_shard_map_gives_the_tokens_of_jit(name):
    models = models_of(name)
    state = specdec.init(*models, PROMPTS, PARAMS, draft_tokens=3, layout=PAGES)
    specs = state.specs("data")
    assert set(jax.tree.leaves(specs)) == {P("data")}  # so a bare P("data") is right too
    split = jax.shard_map(three_rounds, mesh=MESH, in_specs=(P(), P(), specs), out_specs=specs)
    found, expected = (jax.jit(run)(*models, state).requests for run in (split, three_rounds))
    assert_same_requests(found, expected)
    assert (expected.lengths >= state.requests.lengths + 3).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dspark", "model", "tree"])
def test_the_other_drafters_trace_under_shard_map(name):
    models = pair(name)
    state = jax.eval_shape(lambda: specdec.init(*models, PROMPTS, PARAMS, layout=PAGES))
    split = jax.shard_map(
        three_rounds, mesh=MESH, in_specs=(P(), P(), P("data")), out_specs=P("data")
    )
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(split, *models, state), state)


@pytest.mark.slow
def test_states_of_unequal_prompts_stack_for_pmap():
    models, params = pair("eagle", layers=1), SamplingParams(max_new_tokens=12)
    halves = prompts_of(3, 9), prompts_of(14, 16, seed=1)
    states = [greedy_init(*models, half, params, draft_tokens=2, layout=PAGES) for half in halves]
    assert states[0].requests.tokens.shape != states[1].requests.tokens.shape
    stacked = jax.pmap(three_rounds, in_axes=(None, None, 0))(*models, State.stack(states))
    for index, state in enumerate(states):
        expected = jax.jit(three_rounds)(*models, state).requests
        found = jax.tree.map(lambda x, index=index: np.asarray(x)[index], stacked.requests)
        width = expected.tokens.shape[1]
        assert_same_requests(found.replace(tokens=found.tokens[:, :width]), expected)
    with pytest.raises(SpecdecError, match="one batch size"):
        State.stack([states[0], states[1].replace(draft_tokens=1)])


@pytest.mark.parametrize(
    ("name", "other"), slow_unless([("eagle3", "tp")], [("eagle3", "tp"), ("mtp", "cp")])
)
def test_a_jitted_step_compiles_once_on_a_mesh(name, other, compilations):
    models, layout = pair(name), Layout(page_size=8, mesh=make_mesh(dp=2, **{other: 2}))
    state = greedy_init(*models, PROMPTS, SamplingParams(max_new_tokens=12), layout=layout)
    step = jax.jit(lambda *given: specdec.step(*given), donate_argnums=2)
    compilations.clear()
    for _ in range(3):
        state, _ = step(*models, state)
    assert compilations == ["jit(<lambda>)"]


@pytest.mark.parametrize(
    ("names", "axes", "shape"),
    [
        (("data", "model"), None, (2, 1, 4)),
        (("tp", "sequence"), None, (1, 4, 2)),
        (("x", "y"), None, (1, 1, 8)),
        (("x", "y"), {"x": "cp", "y": "dp"}, (4, 2, 1)),
    ],
)
def test_a_mesh_may_have_the_callers_own_names(names, axes, shape):
    own = jax.make_mesh((2, 4), names)
    mesh = Layout(mesh=own, axes=axes).mesh
    assert (mesh.axis_names, mesh.devices.shape) == (("dp", "cp", "tp"), shape)
    assert set(mesh.devices.ravel()) == set(own.devices.ravel())
    if axes:
        np.testing.assert_array_equal(mesh.devices[..., 0], own.devices.T)
