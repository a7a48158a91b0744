"""How a request is scheduled changes nothing about it, down to its draft logits.

These run on one device. test_pairs.py takes every drafter through the same, on meshes.
"""

import jax
import pytest

from specdec import Handoff, SamplingParams, SpecdecError, make_mesh
from specdec.testing import tiny_drafter
from specdec.testing.checks import assert_drafts_match_reference
from tests.helpers import (
    ATOL,
    Scripted,
    assert_no_page_is_held,
    assert_same,
    engine_for,
    pair,
    prompts_of,
    scripted_pair,
    slow_unless,
)

# Two share exactly two pages; the others end just before, on and just after a page's edge.
(TEXT,) = prompts_of(21)
PROMPTS = [TEXT, [*TEXT[:16], (TEXT[16] + 1) % 67, 5], *prompts_of(15, 16, 17, seed=1)]
PARAMS = SamplingParams(max_new_tokens=24)
SMALL_POOL = 9


def alone(models, prompts=PROMPTS, **options):
    """Each prompt by itself, cold, whole, and with no overlap."""
    engine = engine_for(*models, prefix_cache=False, overlap=False, **options)
    engine.warm_up()
    return [engine.generate([prompt], PARAMS)[0] for prompt in prompts]


def count_preemptions(engine):
    scheduler, preempted = engine._loop.scheduler, []
    preempt = scheduler.preempt
    scheduler.preempt = lambda request: preempted.append(len(request.output)) or preempt(request)
    return preempted


@pytest.fixture(scope="module")
def case():
    models = scripted_pair("eagle3", PROMPTS)
    return models, alone(models, cache_pages=SMALL_POOL)


def test_overlapped_and_preempted(case):
    models, expected = case
    engine = engine_for(*models, cache_pages=SMALL_POOL)
    preempted = count_preemptions(engine)
    assert_same(engine.generate(PROMPTS * 3, PARAMS), expected * 3)
    assert sum(emitted > 1 for emitted in preempted) >= 2
    assert_no_page_is_held(engine)


def test_warm(case):
    models, expected = case
    engine = engine_for(*models, cache_pages=SMALL_POOL)
    engine.warm_up()
    results = [engine.generate([prompt], PARAMS)[0] for prompt in (TEXT, PROMPTS[1], TEXT)]
    assert_same(results, [expected[0], expected[1], expected[0]])
    # Where the prompts branch, a drafter that looks ahead must redo the page before.
    assert [r.cached_tokens for r in results] == [0, 16 - 8 * models[1].lookahead, 16]

    second_turn = TEXT + results[0].token_ids + [3, 4]
    (warm,) = engine.generate([second_turn], PARAMS)
    assert warm.cached_tokens == 40
    assert_same([warm], alone(models, [second_turn], cache_pages=SMALL_POOL))


def test_chunked_with_an_edge_inside_generated_text(case):
    models, expected = case
    engine = engine_for(*models, cache_pages=SMALL_POOL, prefill_tokens=7, prefix_cache=False)
    preempted = count_preemptions(engine)
    assert_same(engine.generate(PROMPTS, PARAMS), expected)
    job = engine.submit(TEXT, PARAMS)
    while len(job.token_ids) < 9:
        engine.step()
    engine._loop.scheduler.preempt(job._request)
    assert_same([job.result()], expected[:1])
    assert max(preempted) > 7


def test_handed_off(case):
    models, expected = case
    prefiller, decoder = (engine_for(*models, cache_pages=SMALL_POOL) for _ in range(2))
    handoffs = [prefiller.prefill(prompt, PARAMS) for prompt in PROMPTS]
    handoffs[::2] = [Handoff.from_bytes(handoff.to_bytes()) for handoff in handoffs[::2]]
    results = decoder.generate(handoffs)
    assert_same(results, expected)
    assert results[1].cached_tokens > 0
    assert_no_page_is_held(prefiller)
    assert_no_page_is_held(decoder)


@pytest.mark.parametrize("chunk", slow_unless([16], [1, 16]))
def test_chunks_of_any_size(chunk):
    models = scripted_pair("eagle3", PROMPTS)
    engine = engine_for(*models, cache_pages=SMALL_POOL, prefill_tokens=chunk)
    assert_same(engine.generate(PROMPTS, PARAMS), alone(models, cache_pages=SMALL_POOL))


@pytest.mark.slow
def test_handed_off_from_one_device_and_pages_of_8_to_two_others_and_pages_of_4_and_back():
    models = scripted_pair("glm_moe_dsa/mtp", PROMPTS)
    mesh = make_mesh(cp=2, devices=jax.devices()[2:])
    single, ranks = (
        engine_for(*models),
        engine_for(*models, mesh=mesh, page_size=4, cp_interleave=2),
    )
    expected = single.generate(PROMPTS, PARAMS)
    single.update_weights()  # empties the prefix cache
    for decoder, prefiller in (single, ranks), (ranks, single):
        handoffs = [prefiller.prefill(prompt, PARAMS) for prompt in PROMPTS]
        decoder.update_weights()
        assert_same(decoder.generate(handoffs), expected)


@pytest.mark.parametrize("name", slow_unless(["eagle3"], ["eagle3", "dflash"]))
def test_a_separate_draft_pool_is_as_good_and_a_blind_one_is_not(name):
    target, drafter = scripted_pair(name, PROMPTS)
    (expected,) = alone((target, drafter), [TEXT], cache_pages=SMALL_POOL)

    def warm(**options):
        engine = engine_for(target, drafter, cache_pages=SMALL_POOL, **options)
        engine.warm_up()
        engine.generate([TEXT], PARAMS)
        (result,) = engine.generate([TEXT], PARAMS)
        assert (result.cached_tokens, result.token_ids) == (16, expected.token_ids)
        assert_no_page_is_held(engine)
        return result

    assert_same([warm(draft_cache="separate")], [expected])
    blind = warm(draft_cache="separate-blind").trace[0].draft_logits
    assert 0.01 < abs(blind - expected.trace[0].draft_logits).max() < 100


def test_separate_pools_reuse_only_what_both_hold():
    target, drafter = scripted_pair("eagle3", PROMPTS)
    target.supports_shared_draft_layers = False
    engine = engine_for(target, drafter, cache_pages=SMALL_POOL)
    (cold,) = engine.generate([TEXT], PARAMS)
    engine._loop.scheduler.pools[0][1].forget()
    (again,) = engine.generate([TEXT], PARAMS)
    assert again.cached_tokens == 0
    assert_same([again], [cold])


@pytest.mark.slow
def test_new_weights_leave_nothing_stale_and_compile_nothing(compilations):
    target, drafter = scripted_pair("dflash", PROMPTS)
    engine = engine_for(target, drafter, cache_pages=SMALL_POOL)
    engine.warm_up()
    engine.generate([TEXT], PARAMS)
    new_drafter = Scripted(tiny_drafter("dflash", target, seed=7), target, PROMPTS, [1] * 7)
    new_target, _ = pair("dflash", seed=8)
    for weights in ({"drafter": new_drafter}, {"target": new_target}):
        compilations.clear()
        engine.update_weights(**weights)
        results = [engine.generate([prompt], PARAMS)[0] for prompt in (TEXT, PROMPTS[2], TEXT)]
        assert compilations == []
        assert [result.cached_tokens for result in results] == [0, 0, 16]
        (fresh,) = alone((engine.target, engine.drafter), [TEXT], cache_pages=SMALL_POOL)
        assert_same(results[::2], [fresh, fresh])

    job = engine.submit(TEXT, PARAMS)
    while len(job.token_ids) < 3:
        engine.step()
    engine.update_weights(target=target)
    before = job.token_ids
    (rest,) = alone((target, new_drafter), [TEXT + before], cache_pages=SMALL_POOL)
    assert job.result().token_ids == (before + rest.token_ids)[:24]


def test_a_borrowed_reduced_head_follows_the_targets_new_weights():
    (target, drafter), (new_target, _) = pair("eagle3"), pair("eagle3", seed=8)
    drafter.lm_head = None
    engine = engine_for(target, drafter, cache_pages=SMALL_POOL)
    engine.warm_up()
    engine.update_weights(target=new_target)
    assert engine.drafter.lm_head is None
    assert_drafts_match_reference(new_target, drafter, engine.generate([TEXT], PARAMS), 3, ATOL)
    with pytest.raises(SpecdecError, match="same configuration"):
        engine.update_weights(target=pair("eagle3", max_length=99)[0])
