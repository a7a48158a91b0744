"""What RL asks of an engine: weights as a learner holds them, their versions, and its memory."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from specdec import SpecdecError
from specdec.checkpoints import load_target, save_target
from specdec.engine.updates import updated
from specdec.testing import tiny_target
from tests.helpers import assert_no_page_is_held, engine_for, greedy, pair, prompts_of

TARGET, DRAFTER = pair("eagle3")
NEXT = tiny_target("qwen3", seed=5)
(PROMPT,) = prompts_of(17)
UP = "layers.1.mlp.up_proj.weight"


def published(target, folder):
    return safetensors.numpy.load_file(save_target(target, folder) / "model.safetensors")


def assert_same_weights(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


# Transposed; one tensor an expert; stacked experts; and stacked the other way round.
@pytest.mark.parametrize("family", ["gpt2", "deepseek_v3", "qwen3_5_moe_text", "gpt_oss"])
def test_a_checkpoints_tensors_give_the_model_that_loading_it_does(family, tmp_path):
    tensors = published(tiny_target(family, seed=5), tmp_path)
    assert_same_weights(updated(tiny_target(family), tensors), load_target(tmp_path))


def test_a_tied_head_may_be_given_but_must_equal_the_embedding():
    target = tiny_target("gpt2")
    target.lm_head = None
    head = np.asarray(target.head) + 1
    tensors = {"lm_head.weight": head, "transformer.wte.weight": head.copy()}
    np.testing.assert_array_equal(updated(target, tensors).head, head)
    with pytest.raises(SpecdecError, match="ties them"):
        updated(target, tensors | {"lm_head.weight": head + 1})


def test_weights_that_are_left_out_stay():
    expected, new = nnx.clone(TARGET), NEXT.layers[1].mlp.up_proj.weight[...]
    expected.layers[1].mlp.up_proj.weight[...] = new
    only = nnx.state(NEXT, lambda path, _: ".".join(map(str, path)) == UP)
    for given in only, nnx.to_pure_dict(only), {f"model.{UP}": new}:
        assert_same_weights(updated(TARGET, given), expected)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "no weights"),
        ({"model.layers.9.mlp.up_proj.weight": np.zeros(3)}, "has no tensor model.layers.9"),
        ({f"model.{UP}": np.zeros(3)}, r"has shape \(3,\)"),
        ({f"model.{UP}": "text"}, "must be a JAX or NumPy array"),
        (nnx.state(tiny_target("qwen3", vocab_size=9)), r"must be float\[67, "),
        (nnx.state(DRAFTER), "has no tensors"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name(given, cause):
    with pytest.raises(SpecdecError, match=cause):
        updated(TARGET, given)


def test_a_request_outlives_a_training_step_and_tells_which_weights_drew_each_token(compilations):
    engine = engine_for(TARGET, DRAFTER)
    job = engine.submit(PROMPT, max_new_tokens=20)
    engine.step()
    learner = jax.tree.map(jnp.copy, nnx.state(NEXT, nnx.Param))
    pools = [weakref.ref(x) for x in jax.tree.leaves(engine._runner.state)]
    compilations.clear()

    engine.release_cache()
    before = job.token_ids
    engine.update_weights(learner)
    engine.update_weights(drafter=nnx.state(DRAFTER))
    jax.tree.map(lambda x: x.delete(), learner)  # as if donated
    assert [pool() for pool in pools] == [None] * len(pools)
    engine.restore_cache()
    result = job.result()

    assert compilations == []
    assert 1 < len(before) < 20
    assert result.weight_versions == [0] * len(before) + [1] * (20 - len(before))
    assert result.token_ids == before + greedy(NEXT, PROMPT + before, 20 - len(before))

    engine.update_weights(TARGET, version=40)
    engine.release_cache()
    (result,) = engine.generate([PROMPT], max_new_tokens=5)
    assert (result.token_ids, result.weight_versions) == (greedy(TARGET, PROMPT, 5), [40] * 5)
    assert_no_page_is_held(engine)
