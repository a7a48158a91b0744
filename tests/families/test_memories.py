"""The families that keep a state or a window draft and decode alike, however they are served."""

import functools

import jax
import numpy as np
import pytest

from specdec import Handoff, ModelDrafter, SamplingParams, Tree, make_mesh
from specdec.testing import checks, tiny_drafter, tiny_target
from specdec.testing.reference import reference_logits
from specdec.train import Example, Recipe, fit
from tests.drafters.test_tree import best_paths, path_scores
from tests.helpers import (
    ATOL,
    Scripted,
    accepted_counts,
    assert_no_page_is_held,
    assert_same,
    engine_for,
    prompts_of,
    slow_unless,
)

METHODS = {"qwen3_5": "mtp", "gemma4": "eagle3", "gpt_oss": "eagle3"}
VOCAB = 7
"""So few that a random tree is often right."""
PROMPTS = prompts_of(1, 35, 17, 26, vocab=VOCAB)
PARAMS = SamplingParams(max_new_tokens=26)
SIZES = {"page_size": 4, "cache_pages": 24, "prefill_tokens": 16}


@functools.cache
def models(family):
    """A target, and a drafter of whose three drafts none, some and all are accepted."""
    target = tiny_target(family, vocab_size=VOCAB)
    drafter = tiny_drafter(METHODS[family], target)
    return target, Scripted(drafter, target, PROMPTS, script=(0, 3, 1, 3, 0, 2, 3))


@functools.cache
def cold(family):
    """Each prompt alone, in chunks."""
    engine = engine_for(*models(family), **SIZES)
    return [engine.generate([prompt], PARAMS)[0] for prompt in PROMPTS]


def assert_as_with_no_cache(target, results):
    """A stale state may leave the likeliest token as it is, so their odds are compared too."""
    for result in results:
        prompt, tokens = result.prompt_token_ids, result.token_ids
        logits = reference_logits(target, prompt + tokens)[len(prompt) - 1 : -1]
        logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        assert tokens == logprobs.argmax(axis=1).tolist()
        assert len(tokens) == PARAMS.max_new_tokens
        np.testing.assert_allclose(result.logprobs, logprobs.max(axis=1), atol=ATOL)


def assert_as_cold(family, results):
    assert_as_with_no_cache(models(family)[0], results)
    assert_same(results, cold(family))


@pytest.mark.parametrize("family", slow_unless(["qwen3_5"], METHODS))
def test_cold_warm_preempted_and_handed_off(family):
    target, drafter = models(family)
    assert_as_with_no_cache(target, cold(family))
    checks.assert_drafts_match_reference(target, drafter.inner, cold(family), 3, ATOL)
    assert accepted_counts(cold(family)) == {0, 1, 2, 3}

    engine = engine_for(target, drafter, **SIZES)
    pairs = [(engine.prefill(p, PARAMS), engine.generate([p], PARAMS)[0]) for p in PROMPTS]
    handoffs, warm = zip(*pairs, strict=True)
    assert [result.cached_tokens for result in warm] == [0, 32, 16, 24]
    assert_as_cold(family, warm)

    # Twice as many requests as slots, so that each slot and each state's page is used again.
    engine = engine_for(target, drafter, **SIZES)
    sent = [Handoff.from_bytes(handoff.to_bytes()) for handoff in handoffs]
    jobs, kinds = [engine.submit(one, PARAMS) for one in PROMPTS], set()
    jobs += [engine.submit(one) for one in sent]
    while events := engine.step():
        kinds |= {event.kind for event in events}
    assert "preempted" in kinds
    for half in jobs[:4], jobs[4:]:
        assert_as_cold(family, [job.result() for job in half])
    assert_no_page_is_held(engine)


@pytest.mark.slow
@pytest.mark.parametrize("family", METHODS)
def test_whole_prompts_on_four_ranks(family):
    mesh = make_mesh(cp=2, tp=2)
    engine = engine_for(*models(family), mesh=mesh, page_size=4, prefill_tokens=64)
    assert_as_cold(family, engine.generate(PROMPTS, PARAMS))
    prefiller = engine_for(*models(family), **SIZES)
    assert_as_cold(family, engine.generate([prefiller.prefill(p, PARAMS) for p in PROMPTS]))


@pytest.mark.slow
@pytest.mark.parametrize("family", METHODS)
def test_as_a_tree(family):
    (target, scripted), weighed = models(family), {}

    def note(depth, tokens, lengths, logprobs):
        for row, length, found in zip(tokens.tolist(), lengths.tolist(), logprobs, strict=True):
            weighed.setdefault((depth, *row[: length + 1]), np.ravel(found))

    class Watched(Tree):
        """A tree's draft has no logits, so they are read as it grows."""

        def _grow(self, expand, context):
            def watched(depth, *level):
                logprobs, ids = expand(depth, *level)
                seen = context.tokens, context.lengths, logprobs
                jax.debug.callback(functools.partial(note, depth), *seen)
                return logprobs, ids

            return super()._grow(watched, context)

    engine = engine_for(target, Watched(scripted.inner, width=3, nodes=12), **SIZES)
    results = engine.generate(PROMPTS, PARAMS)
    assert_as_with_no_cache(target, results)
    assert {0, 1, 2} <= accepted_counts(results)
    for one in results[0].trace[:-1]:
        history = PROMPTS[0] + results[0].token_ids[: one.emitted]
        paths = best_paths(target, scripted.inner, history, width=3, nodes=12, depth=3)
        assert sorted(one.drafted) == sorted(path[-1] for path in paths)
        scores = path_scores(target, scripted.inner, history, width=3, depth=3)
        expected = [score - scores.get(path[:-1], 0) for path, score in scores.items()]
        found = np.concatenate([weighed[depth, *history] for depth in range(3)])
        np.testing.assert_allclose(found, expected, atol=ATOL)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@pytest.mark.parametrize("family", METHODS)
def test_a_drafter_learns_from_packed_texts(family, method):
    examples = [Example.of(r.prompt_token_ids[-6:], r.token_ids[:8]) for r in cold(family)]
    sizes = {"batch_size": 2, "length": 32, "draft_tokens": 2, "layers": 1}
    recipe = Recipe(method=method, steps=40, learning_rate=1e-2, **sizes)
    options = {"held_back": 0, "devices": jax.devices()[:1], "report_every": 10}
    first, *_, last = fit(models(family)[0], examples, recipe, **options)[1]
    assert last.loss < 0.8 * first.loss


@pytest.mark.slow
def test_a_hybrid_drafts_as_a_small_model_and_its_rejected_guesses_leave_no_trace():
    target, small = models("qwen3_5")[0], tiny_target("qwen3_5", vocab_size=VOCAB, seed=1)
    drafter = Scripted(ModelDrafter(small), target, PROMPTS, script=(0, 3, 1, 3, 0, 2, 3))
    results = engine_for(target, drafter, **SIZES).generate(PROMPTS, PARAMS)
    assert accepted_counts(results) == {0, 1, 2, 3}
    checks.assert_drafts_match_reference(target, drafter.inner, results, 3, ATOL)
