"""A long random history of everything that can happen to an engine.

test_scheduler.py has far longer ones, with no device.
"""

import collections
import functools
import random

import jax
import numpy as np
import pytest

from specdec import SamplingParams
from specdec.engine.pages import PagePool
from tests.helpers import ATOL, assert_no_page_is_held, engine_for, page_pools, pair, prompts_of

VOCAB = 6


class History:
    """Requests come from a small family of overlapping prompts, so that they share pages."""

    def __init__(self, family, draft_cache, seed):
        self.rng, self.events = random.Random(seed), collections.Counter()
        sizes = {"vocab_size": VOCAB, "layers": 1 if family == "llama" else 2}
        self.weights = [pair(f"{family}/eagle", **sizes, seed=s) for s in (0, 1)]
        options = {"page_size": 4, "cache_pages": 18, "draft_cache": draft_cache}
        options["greedy_only"] = False
        self.engine, self.prefiller = (engine_for(*self.weights[0], **options) for _ in range(2))
        solo = options | {"prefix_cache": False, "overlap": False}
        self.referees = [engine_for(*weights, **solo) for weights in self.weights]
        for engine in (self.engine, *self.referees):
            engine.warm_up()
        stems = prompts_of(9, 13, 20, vocab=VOCAB)
        tails = prompts_of(0, 1, 2, 5, vocab=VOCAB, seed=1)
        self.prompts = [stem[:cut] + tail for stem in stems for cut in (4, 20) for tail in tails]
        self.params = [
            SamplingParams(max_new_tokens=3),
            SamplingParams(max_new_tokens=22),
            SamplingParams(max_new_tokens=16, temperature=1, seed=1),
            SamplingParams(max_new_tokens=16, temperature=1, seed=2, stop_token_ids=[0]),
        ]
        self.version, self.open, self.answers, self.frozen = 0, [], {}, {}
        for index, pool in enumerate(page_pools(self.engine)):
            pool.allocate = functools.partial(self.allocate, index, pool)

    def allocate(self, index, pool):
        """One step can evict a page and publish the same tokens in it again, rounded otherwise."""
        holders = list(pool.holders)
        page = PagePool.allocate(pool)
        assert not holders[page]
        self.frozen.pop((index, page), None)
        return page

    def answer(self, prompt, params):
        key = (self.version, tuple(prompt), params)
        if key not in self.answers:
            (self.answers[key],) = self.referees[self.version].generate([prompt], params)
        return self.answers[key]

    def submit(self):
        prompt, params = self.rng.choice(self.prompts), self.rng.choice(self.params)
        if self.rng.random() < 0.15:
            job = self.engine.submit(self.prefiller.prefill(prompt, params))
            self.events["hand-off"] += 1
        else:
            job = self.engine.submit(prompt, params)
        self.open.append((job, self.answer(prompt, params)))
        self.events["submit"] += 1

    def cancel(self):
        if self.open:
            self.rng.choice(self.open)[0].cancel()

    def preempt(self):
        scheduler = self.engine._loop.scheduler
        if scheduler.seats:  # with its results still on their way
            scheduler.preempt(self.rng.choice(list(scheduler.seats)))
            self.events["preempt"] += 1

    def evict(self):
        pool = self.rng.choice(page_pools(self.engine))
        self.events["evict"] += bool(pool.cached)
        pool.release([pool.allocate() for _ in range(min(pool.available, len(pool.free) + 2))])

    def swap(self):
        while self.open:  # a request that spanned the swap would have no answer of its own
            self.step()
        self.version ^= 1
        for engine in (self.engine, self.prefiller):
            engine.update_weights(*self.weights[self.version])
        self.frozen.clear()
        self.events["swap"] += 1

    def reload(self):
        """A swap that requests span. The weights are the same, so their answers still hold."""
        self.events["reload"] += bool(self.engine._loop.scheduler.seats)
        self.engine.update_weights(*self.weights[self.version])
        self.frozen.clear()

    def step(self):
        self.engine.step()
        self.check_pages()
        for job, expected in [entry for entry in self.open if entry[0].done]:
            self.open.remove((job, expected))
            result = job.result()
            self.events[result.finish_reason] += 1
            self.events["hit"] += result.cached_tokens > 0
            count = len(result.token_ids) if result.finish_reason == "cancelled" else None
            assert result.token_ids == expected.token_ids[:count]
            np.testing.assert_allclose(result.logprobs, expected.logprobs[:count], atol=ATOL)
            assert result.trace == expected.trace[: count and len(result.trace)] or count == 0

    def check_pages(self):
        """Counts add up, and a page keeps its bytes for as long as it is published."""
        state, scheduler = self.engine._runner.state, self.engine._loop.scheduler
        seats, layers = scheduler.seats.values(), collections.defaultdict(list)
        for model, cache in enumerate([state.cache, state.draft_cache]):
            for layer in cache.layers:
                layers[scheduler.sizes.pool_of(model, layer.memory.retention)].append(layer)
        pools, frozen = page_pools(self.engine), {}
        for index, pool in enumerate(pools):
            held = collections.Counter(
                page for seat in seats for page in seat.leases[index].pages.values()
            )
            assert pool.holders == [held[page] for page in range(len(pool.holders))]
            assert sorted([*held, *pool.free, *pool.cached]) == list(range(len(pool.holders)))
            assert all(page in pool._key_of for page, count in held.items() if count > 1)
            arrays = [np.array(x) for x in jax.tree.leaves(layers[index])]
            for page, key in pool._key_of.items():
                frozen[index, page] = content = key, [x[page].tobytes() for x in arrays]
                assert self.frozen.get((index, page), content) == content
        self.frozen = frozen

    def run(self, requests):
        actions = [self.submit, self.step, self.cancel, self.preempt, self.evict]
        actions += [self.swap, self.reload]
        while self.events["submit"] < requests:
            weights = [30 if len(self.open) < 9 else 0, 50, 3, 3, 3, 0.3, 1]
            self.rng.choices(actions, weights)[0]()
        self.swap()
        assert_no_page_is_held(self.engine)
        assert_no_page_is_held(self.prefiller)
        kinds = ["hand-off", "preempt", "evict", "swap", "reload", "hit"]
        kinds += ["stop", "length", "cancelled"]
        assert all(self.events[kind] for kind in kinds), self.events


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "draft_cache", "requests"),
    [
        ("llama", "shared", 300),
        ("llama", "separate", 200),
        ("qwen3_5", "shared", 150),  # a state
        ("gpt_oss", "separate", 150),  # a window
    ],
)
def test_no_page_leaks_or_changes_and_every_request_gets_the_output_it_has_alone(
    family, draft_cache, requests
):
    History(family, draft_cache, seed=requests).run(requests)
