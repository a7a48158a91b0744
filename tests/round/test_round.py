"""The pure round, with every drafter."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Draft, Drafter, Layout, SamplingParams
from specdec.memory.kind import FOREVER
from specdec.round.state import Status
from specdec.testing import checks, tiny_drafter, tiny_target
from tests.helpers import (
    ATOL,
    Scripted,
    accepted_counts,
    engine_for,
    greedy,
    greedy_init,
    pair,
    prompts_of,
    scripted_pair,
    slow_unless,
)

step = jax.jit(specdec.step)
decode = jax.jit(specdec.decode, static_argnums=3)
PAGES = Layout(page_size=16)


def outputs(state):
    requests = jax.device_get(state.requests)
    spans = zip(requests.tokens, requests.settings.prompt_length, requests.lengths, strict=True)
    return [tokens[start : end + 1].tolist() for tokens, start, end in spans]


def entries(state):
    """Every committed cache entry, in token order."""
    lengths = state.requests.lengths
    caches = state.caches
    views = [cache.view(jnp.zeros_like(lengths), lengths, jnp.arange(32)) for cache in caches]
    return [[view.read(pool) for pool in c.layers] for view, c in zip(views, caches, strict=True)]


# The other families are paged in tests/parity, and the drafters in engine/test_pairs.py.
@pytest.mark.parametrize("family", slow_unless(["qwen2"], ["qwen2", "deepseek_v32"]))
def test_plain_decoding_equals_decoding_with_no_cache(family):
    target, prompts = tiny_target(family), prompts_of(1, 21)
    results = engine_for(target, None).generate(prompts, max_new_tokens=12)
    assert [r.token_ids for r in results] == [greedy(target, p, 12) for p in prompts]
    assert [r.acceptance_length for r in results] == [1, 1]


@pytest.mark.parametrize("name", ["ngram", "eagle3", "tree"])
def test_greedy_output_equals_plain_decoding(name):
    # In a vocabulary this small, random drafters are right often enough.
    target, drafter = pair(name, vocab_size=5)
    prompts = prompts_of(1, 7, 18, 12, vocab=5)
    results = engine_for(target, drafter, greedy_only=False).generate(prompts, max_new_tokens=40)
    assert [r.token_ids for r in results] == [greedy(target, p, 40) for p in prompts]
    assert len(accepted_counts(results)) > 1


def test_draft_logits_equal_cache_free_ones_through_any_acceptance():
    prompts = prompts_of(1, 7, 18)
    target, drafter = scripted_pair("dflash", prompts)
    results = engine_for(target, drafter).generate(prompts, max_new_tokens=24)
    assert accepted_counts(results) == {0, 1, 2, 3}
    checks.assert_drafts_match_reference(target, drafter.inner, results, 3, ATOL)


@pytest.mark.parametrize("name", slow_unless(["eagle3"], ["eagle3", "mtp", "dflash"]))
def test_caches_equal_a_fresh_prefill_after_each_round(name):
    target, inner = pair(name)
    (prompt,), script = prompts_of(5), np.zeros(32, int)
    script[[5, 6, 10, 12, 16]] = 0, 3, 1, 3, 0
    drafter = Scripted(inner, target, [prompt], script, length=32)

    def start(tokens):
        params = SamplingParams(max_new_tokens=28 - len(tokens))
        return greedy_init(target, drafter, [tokens], params, draft_tokens=3, layout=PAGES)

    state = start(prompt)
    for accepted in (0, 3, 1, 3, 0):
        state, info = step(target, drafter, state)
        assert info.accepted.tolist() == [accepted]
        fresh = start(prompt + outputs(state)[0][:-1])
        chex.assert_trees_all_close(entries(state), entries(fresh), atol=ATOL)
        logits = [step(target, drafter, s)[1].draft_logits for s in (state, fresh)]
        chex.assert_trees_all_close(*logits, atol=ATOL)


class TestRoundUnderVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_round_keeps_the_shapes_of_its_state(self):
        target = tiny_target(layers=1)
        drafter, prompts = tiny_drafter("eagle", target), prompts_of(4, 9)
        state = specdec.init(target, drafter, prompts, draft_tokens=2, layout=PAGES)
        after, info = self.variant(specdec.step)(target, drafter, state)
        chex.assert_trees_all_equal_shapes_and_dtypes(after, state)
        wanted = [greedy(target, p, 1 + int(n)) for p, n in zip(prompts, info.added, strict=True)]
        assert outputs(after) == wanted


def test_the_device_loop_equals_single_rounds_and_stops_early():
    prompts = prompts_of(3, 10)
    target, drafter = scripted_pair("eagle", prompts)
    state = greedy_init(target, drafter, prompts, SamplingParams(max_new_tokens=9), draft_tokens=3)
    looped, log = decode(target, drafter, state, 12)
    for index in range(12):
        state, info = step(target, drafter, state)
        np.testing.assert_array_equal(log.added[index], info.added)
    assert outputs(looped) == outputs(state) == [greedy(target, p, 9) for p in prompts]
    assert log.status[-1].tolist() == [Status.LENGTH] * 2
    assert (log.drafted[-1] == -1).all()  # that round never ran


@pytest.mark.parametrize(
    ("drafter", "prompts", "cause"),
    [
        (pair("eagle", vocab_size=9)[1], [[1]], "another target"),
        (None, [[1]], "expected a Drafter"),
        (specdec.Plain(), [1, 2], "list of token ids"),
        (specdec.Plain(), jnp.array([[67]]), "outside the vocabulary"),
    ],
)
def test_init_refuses_bad_input(drafter, prompts, cause):
    with pytest.raises(specdec.SpecdecError, match=cause):
        specdec.init(pair("eagle")[0], drafter, prompts)


def test_a_greedy_only_state_refuses_to_sample():
    with pytest.raises(specdec.SpecdecError, match="greedy_only"):
        greedy_init(*pair("eagle"), [[1]], SamplingParams(temperature=1))


def test_padded_rows_write_nothing():
    target, drafter = pair("eagle3")
    params = SamplingParams(max_new_tokens=8)
    state = greedy_init(target, drafter, prompts_of(5, 16, 17), params, layout=PAGES)
    # Idle rows have a table of zeros and a length of 0, which name the first request's first page.
    part = state.take(jnp.array([0, 9, 1, 9, 9, 2, 9, 9]))
    after, info = step(target, drafter, part)
    assert (info.added > 0).tolist() == [1, 0, 1, 0, 0, 1, 0, 0]

    allowed = np.zeros(state.cache.layers[0].stored["keys"].shape[:2], bool)
    for table, length in zip(state.caches[0].page_tables[FOREVER], (5, 16, 17), strict=True):
        for position in range(length, length + 6):
            allowed[table[position // 16], position % 16] = True
    caches = [jax.tree.leaves((s.cache.layers, s.draft_cache.layers)) for s in (state, after)]
    for old, new in zip(*caches, strict=True):
        np.testing.assert_array_equal(np.asarray(old)[~allowed], np.asarray(new)[~allowed])
        assert (np.asarray(old) != np.asarray(new)).any()


class Wild(Drafter):
    def propose(self, target, caches, carry, context):
        tokens = jnp.broadcast_to(jnp.array([-1, 10**6, 3]), (len(context.tokens), 3))
        logits = jnp.full((*tokens.shape, target.config.vocab_size), jnp.nan)
        return Draft(tokens, jnp.ones(tokens.shape, bool), logits), caches


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_drafter_costs_only_speed(temperature):
    target, prompts = tiny_target(), prompts_of(4)
    settings = {"max_new_tokens": 10, "temperature": temperature, "seed": 1}
    wild, plain = (engine_for(target, drafter, greedy_only=False) for drafter in (Wild(), None))
    with pytest.warns(RuntimeWarning, match="NaN"):
        (result,) = wild.generate(prompts, **settings)
    assert result.token_ids == plain.generate(prompts, **settings)[0].token_ids
    assert result.trace[0].drafted == []
