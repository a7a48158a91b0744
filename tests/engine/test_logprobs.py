"""Samples, scores and log-probabilities equal those of a cache-free pass, however rounds fall."""

import functools
import json

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import transformers
from scipy import special

from specdec import Handoff, ModelDrafter, SamplingParams, SpecdecError, Tree
from specdec.testing.reference import reference_logits
from tests.engine.laws import TOKENS, assert_joint_law, markov_engine
from tests.helpers import (
    ATOL,
    accepted_counts,
    assert_no_page_is_held,
    engine_for,
    greedy,
    pair,
    prompts_of,
    slow_unless,
)

PROMPTS = prompts_of(3, 37, 13)
EVERYTHING = {
    "max_new_tokens": 20,
    "seed": 1,
    "temperature": 0.7,
    "min_p": 0.05,
    "presence_penalty": 0.7,
    "frequency_penalty": 0.2,
    "logit_bias": {0: 1.5, 66: 2.0, 5: -100},
    "top_logprobs": 3,
    "sampled_logprobs": True,
    "prompt_logprobs": True,
}


@functools.cache
def models(name):
    """The target drafts its own tree, or no draft would be kept."""
    target, drafter = pair("eagle3")
    return target, Tree(ModelDrafter(target), width=3, nodes=6) if name == "tree" else drafter


@functools.cache
def engine_of(name="eagle3"):
    """Its pool is so small that a batch of three preempts."""
    return engine_for(*models(name), greedy_only=False, cache_pages=12)


def as_sampled(logits, output, params):
    """The definition of the settings that these tests use, as log-probabilities."""
    logits, counts = np.array(logits, float), np.bincount(output, minlength=len(logits))
    for token, bias in params.logit_bias:
        logits[token] += bias
    logits -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    p = special.softmax(logits / params.temperature)
    return special.log_softmax(np.where(p >= params.min_p * p.max(), np.log(p), -np.inf))


def assert_rows(logits, tokens, logprobs, tops, count):
    rows = special.log_softmax(np.asarray(logits), axis=-1)
    assert logprobs == pytest.approx(rows[np.arange(len(rows)), tokens], abs=ATOL)
    assert [list(top) for top in tops] == np.argsort(-rows)[:, :count].tolist()
    for row, top in zip(rows, tops, strict=True):
        assert list(top.values()) == pytest.approx(row[list(top)], abs=ATOL)


def assert_everything_is_right(target, result):
    prompt, output, params = result.prompt_token_ids, result.token_ids, SamplingParams(**EVERYTHING)
    logits = reference_logits(target, prompt + output)
    before, after = logits[: len(prompt) - 1], logits[len(prompt) - 1 : -1]
    assert_rows(after, output, result.logprobs, result.top_logprobs, 3)
    assert result.prompt_logprobs[0] is result.prompt_top_logprobs[0] is None
    assert_rows(before, prompt[1:], result.prompt_logprobs[1:], result.prompt_top_logprobs[1:], 3)
    rows = [as_sampled(row, np.array(output[:i], int), params) for i, row in enumerate(after)]
    expected = [row[token] for row, token in zip(rows, output, strict=True)]
    assert result.sampled_logprobs == pytest.approx(expected, abs=ATOL)


@pytest.mark.parametrize("name", slow_unless(["eagle3"], ["eagle3", "tree"]))
def test_every_log_probability_is_right_cold_warm_and_through_preemption(name):
    engine, kinds = engine_of(name), set()
    for _ in "cold", "warm":
        jobs = engine.submit_all(PROMPTS, **EVERYTHING)
        streamed = {job: [] for job in jobs}
        while events := engine.step():
            for event in events:
                kinds.add(event.kind)
                streamed[event.job] += zip(*event[2:], strict=True)
        results = [job.result() for job in jobs]
        for result, seen in zip(results, streamed.values(), strict=True):
            assert_everything_is_right(models(name)[0], result)
            reported = result.token_ids, result.logprobs, result.top_logprobs
            assert seen == list(zip(*reported, strict=True))
    assert "preempted" in kinds
    assert len(accepted_counts(results)) > 1
    assert_no_page_is_held(engine)


def test_a_request_gets_only_what_it_asks_for_whatever_its_batch_mates_do():
    asked = [SamplingParams(max_new_tokens=6, sampled_logprobs=True), SamplingParams(**EVERYTHING)]
    sampled, _, plain = engine_of().generate(PROMPTS, [*asked, SamplingParams(max_new_tokens=1)])
    assert sampled.token_ids == greedy(models("eagle3")[0], PROMPTS[0], 6)
    assert (sampled.sampled_logprobs, sampled.top_logprobs) == ([0] * 6, [])
    assert plain.sampled_logprobs == plain.prompt_logprobs == plain.prompt_top_logprobs == []


def test_a_prefill_that_is_preempted_half_way_scores_each_token_once():
    engine = engine_of()
    # Two chunks a step: the first prompt's, and the start of the second.
    first, job = (engine.submit(p, **EVERYTHING) for p in prompts_of(32, 37, seed=3))
    engine.step()
    engine._loop.drain()
    assert 1 < len(job.prompt_logprobs) < 37
    engine._loop.scheduler.preempt(job._request)
    first.cancel()
    assert_everything_is_right(models("eagle3")[0], job.result())


@pytest.mark.slow
def test_a_hand_off_carries_the_settings_and_what_was_reported():
    engine = engine_of()
    sent = Handoff.from_bytes(engine.prefill(PROMPTS[1], **EVERYTHING).to_bytes())
    (alone,) = engine.generate([PROMPTS[1]], **EVERYTHING)
    for result in engine.generate([sent, sent]):
        assert result.token_ids == alone.token_ids
        assert_everything_is_right(models("eagle3")[0], result)


@pytest.mark.parametrize(("settings", "version"), [({"top_k": 2}, 1), ({"min_p": 0.1}, 2)])
def test_a_hand_off_has_the_oldest_format_that_holds_it(settings, version):
    fields = {"prompt_token_ids": [1], "token_ids": [2], "logprobs": [-1.0], "status": 1}
    params = SamplingParams(**settings)
    data = Handoff(model="", params=params, entries={}, carry={}, **fields).to_bytes()
    header = json.loads(safetensors.numpy.load(data)["header"].tobytes())
    assert (header["format_version"], "min_p" in header["params"]) == (version, version == 2)
    assert Handoff.from_bytes(data).params == params


def test_scores_are_right_after_a_prefix_hit_and_up_to_one_past_the_context():
    engine, target = engine_of(), models("eagle3")[0]
    (text,) = prompts_of(65, seed=7)
    cuts = [(30, 65), (30, 65), (17, 40), (16, 17), (1, 9)]
    for (cut, end), cached in zip(cuts, [0, 24, 16, 8, 0], strict=True):
        (score,) = engine.score([text[:cut]], [text[cut:end]], top_logprobs=20)
        logits = reference_logits(target, text[: end - 1])[cut - 1 :]
        assert_rows(logits, text[cut:end], score.logprobs, score.top_logprobs, 20)
        assert (score.cached_tokens, score.total) == (cached, pytest.approx(sum(score.logprobs)))

    best = greedy(target, PROMPTS[1], 4)
    scores = engine.score([PROMPTS[1]] * 3, [best, [*best[:3], best[3] - 1], []])
    assert [(one.greedy, one.top_logprobs) for one in scores] == [(1, []), (0, []), (1, [])]
    with pytest.raises(SpecdecError, match="at most 65 tokens"):
        engine.score([text], [[1]])
    with pytest.raises(SpecdecError, match="2 prompts but 1 continuations"):
        engine.score(PROMPTS[:2], [[1]])
    assert_no_page_is_held(engine)


def test_a_continuation_that_is_text_gains_no_space_from_sentencepiece():
    vocab = {"▁": 0, "a": 1, "b": 2, "▁b": 3}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "b")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    pieces = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    scores = engine_of().replace(tokenizer=pieces).score(["a", "a"], ["b", " b"])
    assert [score.token_ids for score in scores] == [[2], [3]]


@pytest.mark.parametrize("one_each", [False, True])
def test_samples_of_a_seeded_prompt_differ_and_share_its_pages(one_each):
    engine, prompts = engine_of(), prompts_of(18, 27, seed=10 + one_each)
    params = SamplingParams(max_new_tokens=6, temperature=1, seed=3, sampled_logprobs=True)
    results = engine.generate(prompts, [params] * 2 if one_each else params, n=3)
    assert [result.prompt_token_ids for result in results] == [p for p in prompts for _ in range(3)]
    assert len({tuple(result.token_ids) for result in results}) == 6
    assert [result.cached_tokens for result in results] == [0, 16, 16, 0, 24, 24]
    assert engine.generate([prompts[1]], params)[0].token_ids == results[3].token_ids


def test_a_request_verifies_no_more_drafts_than_it_asks_for():
    each = [SamplingParams(max_new_tokens=8, draft_tokens=n, top_logprobs=1) for n in (0, 1, None)]
    results = engine_of().generate([PROMPTS[0]] * 3, each)
    assert [max(len(one.drafted) for one in result.trace) for result in results] == [0, 1, 3]
    assert len({tuple(result.token_ids) for result in results}) == 1


@pytest.mark.slow
def test_the_joint_law_holds_under_a_bias_a_presence_penalty_and_min_p():
    engine, table = markov_engine(3)
    settings = {"logit_bias": {2: 0.8}, "presence_penalty": 0.9, "min_p": 0.3}
    params = SamplingParams(max_new_tokens=TOKENS, temperature=1.1, seed=0, **settings)
    assert_joint_law(engine, params, lambda text: as_sampled(table[[0, *text][-1]], text, params))
