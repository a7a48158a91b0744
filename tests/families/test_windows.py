"""A target's windowed layers free their old pages, and nothing else shows it."""

from pathlib import Path

import jax
import pytest

from specdec import Handoff, SamplingParams, Tree, Window
from specdec.checkpoints import load_drafter, load_target
from specdec.testing import checks, tiny_drafter, tiny_target
from tests.checkpoints.helpers import write
from tests.helpers import (
    ATOL,
    accepted_counts,
    assert_no_page_is_held,
    assert_same,
    engine_for,
    greedy,
    prompts_of,
)

WINDOW = 7
(PROMPT,) = prompts_of(27)
PARAMS = SamplingParams(max_new_tokens=30, ignore_eos=True)
SIZES = {"batch_size": 1, "page_size": 4, "prefill_tokens": 16}
VERSION_1 = Path(__file__).with_name("handoff-v1-window.safetensors")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A target whose first layer alone is full, and a DFlash whose window ends at the anchor."""
    folder = tmp_path_factory.mktemp("windows")
    keys = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
    target = load_target(write(folder / "target", "llama", **keys), dtype="float32")
    return target, load_drafter(write(folder / "drafter", "speculators_dflash_sliding"), target)[0]


@pytest.fixture
def engine(models):
    return engine_for(*models, **SIZES)


def test_only_a_window_that_the_model_can_outgrow_is_declared():
    assert tiny_target("mistral").cache_spec == (Window(9, heads=2, width=12),) * 2
    assert tiny_target("mistral", max_length=9).cache_spec == tiny_target("llama").cache_spec


def test_old_pages_are_freed_and_output_and_drafts_are_as_with_no_cache(models, engine):
    job, held = engine.submit(PROMPT, PARAMS), []
    while engine.step().unfinished:
        (seat,) = engine._loop.scheduler.seats.values()
        held.append({lease.pool.retention.reads: len(lease.pages) for lease in seat.leases})
    assert max(one[0] for one in held) >= 14
    assert max(one[WINDOW] for one in held) <= 7
    assert job.result().token_ids == greedy(models[0], PROMPT, 30)
    checks.assert_drafts_match_reference(*models, [job.result()], 3, ATOL)
    assert_no_page_is_held(engine)


def test_a_budget_too_small_for_every_slots_window_keeps_every_token_instead():
    target = tiny_target("mistral")
    roomy, tight = (engine_for(target, None, memory_budget=size) for size in (10**6, 30_000))
    assert ["look back" in engine.report() for engine in (roomy, tight)] == [True, False]
    assert sum(x.nbytes for x in jax.tree.leaves(tight._runner.state)) <= 30_000
    assert tight.generate([PROMPT], PARAMS)[0].token_ids == greedy(target, PROMPT, 30)


def test_rounds_are_the_same_cold_warm_and_handed_off(models, engine):
    """Commit ef66758 wrote `VERSION_1` with `prefill(PROMPT, PARAMS)`. Never write it again."""
    cold, prefiller = engine.generate([PROMPT], PARAMS), engine_for(*models, **SIZES)
    sent = prefiller.prefill(PROMPT, PARAMS).to_bytes()
    warm = prefiller.generate([PROMPT], PARAMS)
    assert (cold[0].cached_tokens, warm[0].cached_tokens) == (0, 24)
    assert_same(warm, cold)
    for stored in (sent, VERSION_1.read_bytes()):
        assert_same(engine.generate([Handoff.from_bytes(stored)]), cold)


@pytest.mark.slow
def test_a_tree_is_verified_by_a_target_whose_layers_all_slide():
    target, prompts = tiny_target("mistral", vocab_size=5), prompts_of(1, 18, vocab=5)
    engine = engine_for(target, Tree(tiny_drafter("eagle3", target), width=2, nodes=6))
    results = engine.generate(prompts, max_new_tokens=40)
    assert [result.token_ids for result in results] == [greedy(target, p, 40) for p in prompts]
    assert len(accepted_counts(results)) > 1
    assert_no_page_is_held(engine)
