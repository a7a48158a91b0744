"""On any mesh, output, draft logits and acceptance are one device's.

engine/test_pairs.py takes every drafter and kind of attention over meshes.
"""

import functools

import jax
import pytest

from specdec import SpecdecError, make_mesh
from tests.helpers import (
    accepted_counts,
    assert_same,
    engine_for,
    pair,
    prompts_of,
    scripted_pair,
)

# Three requests in four slots leave a padded row, and the first is shorter than the rank count.
PROMPTS = prompts_of(1, 6, 35)


@functools.cache
def on_one_device(name):
    models = scripted_pair(name, PROMPTS)
    results = engine_for(*models).generate(PROMPTS, max_new_tokens=20)
    assert accepted_counts(results) == {0, 1, 2, 3}
    return models, results


def assert_equals_one_device(name, **options):
    models, expected = on_one_device(name)
    engine = engine_for(*models, **options)
    assert_same(engine.generate(PROMPTS, max_new_tokens=20), expected)
    return engine


@pytest.mark.slow
def test_data_tensor_and_context_parallelism_in_a_mesh_of_the_callers():
    mesh = jax.make_mesh((2, 2, 2), ("model", "data", "cp"))
    on_one_device("mtp")
    with jax.set_mesh(mesh):
        engine = assert_equals_one_device("mtp", mesh=mesh)
        handoffs = [engine.prefill(prompt, max_new_tokens=20) for prompt in PROMPTS]
        assert_same(engine.generate(handoffs), on_one_device("mtp")[1])
        assert "mesh: {'dp': 2, 'cp': 2, 'tp': 2}" in engine.report()
    experts = engine.target.layers[1].mlp.experts.up_proj[...]
    assert experts.addressable_shards[0].data.size == experts.size // 4


@pytest.mark.slow
def test_heads_that_do_not_divide_are_replicated():
    assert_equals_one_device("eagle", mesh=make_mesh(tp=4))  # two KV heads


@pytest.mark.slow
def test_sampling_does_not_depend_on_the_mesh():
    models, settings = (
        pair("eagle"),
        {"max_new_tokens": 16, "temperature": 1, "top_p": 0.9, "seed": 3},
    )
    expected = engine_for(*models, greedy_only=False).generate(PROMPTS, **settings)
    engine = engine_for(*models, mesh=make_mesh(dp=2, cp=2), greedy_only=False)
    assert_same(engine.generate(PROMPTS, **settings), expected)


def test_a_mesh_that_cannot_be_is_refused():
    with pytest.raises(SpecdecError, match="needs 16 devices"):
        make_mesh(cp=4, tp=4)
    mesh = jax.make_mesh((2,), ("model",))
    with pytest.raises(SpecdecError, match="must each be mapped to one of"):
        engine_for(*on_one_device("eagle")[0], mesh=mesh, mesh_axes={"model": "pp"})
