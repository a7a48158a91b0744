"""On any mesh, output, draft logits and acceptance are one device's."""

import functools
import itertools

import jax
import pytest

from specdec import Layout, SamplingParams, SpecdecError, make_mesh, step
from tests.helpers import (
    accepted_counts,
    assert_same,
    engine_for,
    greedy_init,
    pair,
    prompts_of,
    scripted_pair,
    slow_unless,
)

# Three requests in four slots leave a padded row, and the first is shorter than the rank count.
PROMPTS = prompts_of(1, 6, 35)
DRAFTERS = ["eagle", "eagle3", "mtp", "dflash"]
# These reach the cache as one of the above does, or not at all, so each takes one more layout.
OTHERS = {
    "ngram": (3, 1),
    "eagle3-mla": (4, 4),
    "dspark": (3, 8),
    "model": (4, 1),
    "tree": (3, 4),
    "tree-mtp": (4, 8),
}
QUICK = [("eagle", 3, 4)]
LAYOUTS = [*itertools.product(DRAFTERS, [2, 3, 4], [1, 4, 8])]
LAYOUTS += [(name, *layout) for name, layout in OTHERS.items()]


@functools.cache
def on_one_device(name):
    models = scripted_pair(name, PROMPTS)
    results = engine_for(*models).generate(PROMPTS, max_new_tokens=20)
    assert name in ("ngram", "tree", "tree-mtp") or accepted_counts(results) == {0, 1, 2, 3}
    return models, results


def assert_equals_one_device(name, **options):
    models, expected = on_one_device(name)
    engine = engine_for(*models, **options)
    assert_same(engine.generate(PROMPTS, max_new_tokens=20), expected)
    return engine


@pytest.mark.parametrize(("name", "ranks", "interleave"), slow_unless(QUICK, LAYOUTS))
def test_context_parallelism(name, ranks, interleave):
    split = {1: "round_robin", 4: "zigzag", 8: "zigzag" if ranks > 2 else None}[interleave]
    mesh = make_mesh(cp=ranks)
    assert_equals_one_device(name, mesh=mesh, cp_interleave=interleave, prefill_split=split)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DRAFTERS, *OTHERS])
def test_tensor_with_context_parallelism(name):
    engine = assert_equals_one_device(name, mesh=make_mesh(cp=2, tp=2))
    for weight in (engine.target.layers[0].self_attn.o_proj, engine.target.layers[0].mlp.up_proj):
        assert weight.weight[...].addressable_shards[0].data.size == weight.weight.size // 2


@pytest.mark.slow
def test_data_tensor_and_context_parallelism_in_a_mesh_of_the_callers():
    mesh = jax.make_mesh((2, 2, 2), ("tp", "dp", "cp"))
    engine = assert_equals_one_device("mtp", mesh=mesh, greedy_only=False)
    experts = engine.target.layers[1].mlp.experts.up_proj[...]
    assert experts.addressable_shards[0].data.size == experts.size // 2

    _, expected = on_one_device("mtp")
    handoffs = [engine.prefill(prompt, max_new_tokens=20) for prompt in PROMPTS]
    assert_same(engine.generate(handoffs), expected)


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


@pytest.mark.parametrize("axis", slow_unless(["dp"], ["dp", "cp", "tp"]))
def test_a_jitted_step_compiles_once(axis, compilations):
    models, layout = pair("eagle"), Layout(mesh=make_mesh(**{axis: 2}), page_size=8)
    state = greedy_init(*models, PROMPTS[:2], SamplingParams(max_new_tokens=20), layout=layout)
    state, _ = jax.jit(step)(*models, state)
    compilations.clear()
    jax.jit(step)(*models, state)
    assert not compilations


def test_a_mesh_that_cannot_be_is_refused():
    with pytest.raises(SpecdecError, match="needs 16 devices"):
        make_mesh(cp=4, tp=4)
    mesh = jax.make_mesh((2,), ("model",))
    with pytest.raises(SpecdecError, match="must each be mapped to one of"):
        engine_for(*on_one_device("eagle")[0], mesh=mesh, mesh_axes={"model": "pp"})
