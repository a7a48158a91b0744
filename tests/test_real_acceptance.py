"""The bundled drafter on SmolLM2, where acceptance is real."""

import pytest

import specdec
from specdec import bench
from specdec.bench.prompts import SHORT
from specdec.metrics import acceptance_length


@pytest.fixture(scope="module")
def engine():
    return specdec.Engine.from_pretrained(
        draft_tokens=3, batch_size=4, max_length=512, greedy_only=True
    )


@pytest.mark.slow
def test_a_prefix_hit_costs_no_acceptance_unless_the_drafter_is_blind(engine):
    params = specdec.SamplingParams(max_new_tokens=32)
    arms = {arm.name: arm for arm in bench.probe(engine, None, params, count=4, length=200)}
    assert all(arm.cold == arms["shared"].cold > 1.5 for arm in arms.values())
    assert [arm.reused for arm in arms.values()] == [192 / 200] * 3 + [0]
    for name in ("shared", "separate", "reuse off"):
        assert abs(arms[name].change) <= 0.02
    assert arms["separate-blind"].change < -0.1


@pytest.mark.slow
def test_a_tree_accepts_more_than_a_chain_with_the_same_output(engine):
    prompts = [text for _, text in SHORT[::3]]
    tree = engine.replace(drafter=specdec.Tree(engine.drafter))
    runs = [one.generate(prompts, max_new_tokens=48) for one in (engine, tree)]
    assert [r.token_ids for r in runs[0]] == [r.token_ids for r in runs[1]]
    chain, wide = (acceptance_length(one for r in run for one in r.trace) for run in runs)
    assert wide >= 1.15 * chain > 1.15 * 1.8
