"""The bundled drafter on SmolLM2, where acceptance is real."""

import pytest

import specdec
from specdec.bench.prompts import SHORT
from specdec.engine.metrics import acceptance_length


@pytest.mark.slow
@pytest.mark.usefixtures("optimized", "smollm2")
def test_a_tree_accepts_more_than_a_chain_with_the_same_output():
    engine = specdec.Engine.from_pretrained(
        draft_tokens=3, batch_size=4, max_length=512, greedy_only=True
    )
    prompts = [text for _, text in SHORT[::3]]
    tree = engine.replace(drafter=specdec.Tree(engine.drafter))
    runs = [one.generate(prompts, max_new_tokens=48) for one in (engine, tree)]
    assert [r.token_ids for r in runs[0]] == [r.token_ids for r in runs[1]]
    chain, wide = (acceptance_length(one for r in run for one in r.trace) for run in runs)
    assert wide >= 1.15 * chain > 1.15 * 1.8
