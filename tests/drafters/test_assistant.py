"""Gemma 4's assistant. tests/parity has its logits against transformers'."""

import jax
import numpy as np
import pytest

from specdec import Handoff, Tree, load_drafter, make_mesh, testing
from specdec.checkpoints import check_configs
from specdec.drafters.assistant import AssistantConfig, Clusters
from specdec.layers.linear import Embedding
from specdec.testing.checks import assert_drafts_match_reference
from specdec.testing.reference import reference_draft
from specdec.testing.tiny import randomized
from tests.checkpoints.helpers import ABSENT, refused, write
from tests.helpers import ATOL, assert_same, engine_for, greedy, prompts_of
from tests.parity import loaded
from tests.parity.recordings import Recording

PROMPTS = prompts_of(5, 27, 18)
NAME = "gemma4_assistant"


def test_clusters_score_their_own_tokens_as_the_whole_head_does():
    model = testing.tiny_target("gemma4_text", vocab_size=12).config
    config = AssistantConfig(model=model, target_hidden=1, clusters=4, best_clusters=2)
    clusters = randomized(lambda rngs: Clusters(config, rngs=rngs, dtype="float32"))
    head = randomized(lambda rngs: Embedding(12, model.hidden, rngs=rngs, dtype="float32"), 1)
    rng = np.random.default_rng(0)
    order, x = rng.permutation(12), rng.normal(size=(5, model.hidden)).astype("f")
    clusters.token_ordering.set_value(jax.device_put(order))

    expected = x @ np.asarray(head.weight[...]).T
    for row, scores in zip(expected, x @ np.asarray(clusters.centroids.weight[...]).T, strict=True):
        for cluster in scores.argsort()[:2]:
            row[order[3 * cluster : 3 * cluster + 3]] = -np.inf
    np.testing.assert_allclose(jax.jit(Clusters.__call__)(clusters, x, head), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "tensors", "word"),
    [
        ({"backbone_hidden_size": 48}, {}, "another target"),
        ({"num_centroids": 8}, {}, "num_centroids"),
        ({"text_config": {"sliding_window": 8}}, {}, "window"),
        ({"text_config": {"num_kv_shared_layers": 1}}, {}, "num_kv_shared_layers"),
        ({}, {"masked_embedding.token_ordering": np.zeros(67, int)}, "token_ordering"),
        ({}, {"post_projection.weight": ABSENT}, "post_projection.weight"),
    ],
)
def test_what_does_not_fit_is_named(changes, tensors, word, tmp_path):
    text = Recording.load(NAME).config["text_config"] | changes.get("text_config", {})
    folder = write(tmp_path, NAME, tensors, **changes | {"text_config": text})
    with refused(word):
        load_drafter(folder, loaded.target("gemma4"))


def test_a_target_of_another_family_is_refused_by_the_configs(tmp_path):
    with refused("not a llama"):
        check_configs(write(tmp_path / "target", "llama"), write(tmp_path / "drafter", NAME))


@pytest.mark.slow
def test_its_drafts_are_the_same_however_the_targets_cache_was_filled():
    target, drafter = loaded.pair("gemma4_unified_assistant")
    engine, settings = engine_for(target, drafter), {"max_new_tokens": 20, "ignore_eos": True}
    cold = engine.generate(PROMPTS, **settings)
    assert_drafts_match_reference(target, drafter, cold, 3, ATOL)

    warm = engine.generate(PROMPTS, **settings)
    assert any(result.cached_tokens for result in warm)
    assert_same(warm, cold)

    handoffs = [Handoff.from_bytes(engine.prefill(x, **settings).to_bytes()) for x in PROMPTS]
    sharded = engine_for(target, drafter, mesh=make_mesh(tp=2, cp=2))
    assert_same(sharded.generate(handoffs), cold)


@pytest.mark.slow
def test_its_tree_holds_its_chain():
    target, drafter = loaded.pair("gemma4_unified_assistant")
    engine = engine_for(target, Tree(drafter, width=2, nodes=6), draft_tokens=2)
    (result,) = engine.generate(PROMPTS[1:2], max_new_tokens=12, ignore_eos=True)
    assert result.token_ids == greedy(target, PROMPTS[1], 12)
    for one in result.trace:
        chain = reference_draft(target, drafter, PROMPTS[1] + result.token_ids[: one.emitted], 2)
        assert [one.drafted[0], one.drafted[2]] == chain.tokens[0].tolist()
