"""Thousands of requests through the scheduler, the pages and the prefix cache, with no device."""

import collections
import random

import pytest

from specdec import Engine, make_mesh
from specdec.testing import tiny_drafter, tiny_target
from tests.engine.numpy_runner import VOCAB, NumpyRunner, answer
from tests.helpers import assert_no_page_is_held, page_pools, prompts_of
from tests.own import hybrid

STEMS = prompts_of(9, 30, 70, vocab=VOCAB)
TAILS = prompts_of(0, 1, 2, 5, vocab=VOCAB, seed=1)
PROMPTS = [stem[:cut] + tail for stem in STEMS for cut in (4, 16, 70) for tail in TAILS]


def assert_pages_add_up(engine):
    leases = [lease for seat in engine._loop.scheduler.seats.values() for lease in seat.leases]
    for pool in page_pools(engine):
        own = [lease for lease in leases if lease.pool is pool]
        held = collections.Counter(page for lease in own for page in lease.pages.values())
        assert pool.holders == [held[page] for page in range(len(pool.holders))]
        assert sorted([*held, *pool.free, *pool.cached]) == list(range(len(pool.holders)))
        assert all(page in pool._key_of for page, count in held.items() if count > 1)


@pytest.mark.parametrize(
    ("target", "method", "options"),
    [
        (tiny_target, "eagle", {"prefill_tokens": 8}),
        (tiny_target, "ngram", {"draft_cache": "separate", "overlap": False, "dp": 2}),
        (hybrid, "eagle", {"prefill_tokens": 128, "rounds_per_call": 3}),
        (hybrid, "ngram", {"prefill_tokens": 7, "draft_cache": "separate", "dp": 2}),
    ],
)
def test_every_request_reads_only_what_it_should_and_no_page_leaks(target, method, options):
    target, rng, seen = target(vocab_size=VOCAB), random.Random(0), collections.Counter()
    options = {"page_size": 4, "cache_pages": 36, "batch_size": 4, "draft_tokens": 3} | options
    mesh = make_mesh(dp=options.pop("dp", 1))
    engine = Engine(target, tiny_drafter(method, target), mesh=mesh, **options)
    engine._loop.runner, engine._runner.identity = NumpyRunner(engine._runner), "hashes"
    engine._runner.entry_widths, jobs = {}, {}

    while seen["finished"] < 500:
        if len(jobs) < 10 and rng.random() < 0.6:
            prompt, count = rng.choice(PROMPTS), rng.choice([1, 3, 20, 40])
            if not jobs or rng.random() < 0.02:
                jobs[engine.submit(engine.prefill(prompt, max_new_tokens=count))] = prompt, count
                seen["hand-off"] += 1
            else:
                jobs[engine.submit(prompt, max_new_tokens=count)] = prompt, count
        if jobs and rng.random() < 0.03:
            rng.choice(list(jobs)).cancel()
        seen.update(event.kind for event in engine.step())
        assert_pages_add_up(engine)
        for job in [job for job in jobs if job.done]:
            (prompt, count), result = jobs.pop(job), job.result()
            assert result.finish_reason == "cancelled" or len(result.token_ids) == count
            assert result.token_ids == answer(prompt, len(result.token_ids))
            seen.update([result.finish_reason, "hit" * bool(result.cached_tokens)])

    for job in jobs:
        job.cancel()
    assert_no_page_is_held(engine)
    assert all(seen[kind] > 2 for kind in ("preempted", "cancelled", "hit", "hand-off")), seen


def test_a_steps_events_tell_each_requests_whole_story():
    engine = Engine(tiny_target(vocab_size=VOCAB), page_size=4, cache_pages=12, batch_size=2)
    engine._loop.runner = NumpyRunner(engine._runner)
    jobs = [engine.submit(prompt, max_new_tokens=30) for prompt in (STEMS[0], STEMS[1][:8])]
    stories = {job: [] for job in jobs}
    while events := engine.step():
        for event in events:
            stories[event.job].append(event)
    for job, story in stories.items():
        assert [token for event in story for token in event.token_ids] == job.token_ids
    kinds = [[e.kind for e in story if e.kind != "emitted"] for story in stories.values()]
    assert kinds == [["admitted", "finished"], ["admitted", "preempted", "admitted", "finished"]]
