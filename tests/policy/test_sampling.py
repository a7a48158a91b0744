"""Sampled output has the target's distribution, whatever the drafter does."""

import dataclasses
import itertools
from operator import itemgetter
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import specdec
from pallas_kernels import Choice
from specdec import Draft, Layout, Policy, SamplingParams, Trial
from specdec.drafters.base import Context
from specdec.policy import cutoffs
from specdec.policy.sampling import Purpose, likeliest, sample, sample_draft, warp
from specdec.policy.settings import Settings
from specdec.policy.verify import verify
from specdec.testing import tiny_target
from tests.helpers import pair, slow_unless

DRAWS = 100_000
CONFIG = tiny_target(vocab_size=131, layers=1).config


def settings_for(count, **params):
    row = Settings.of([0], SamplingParams(**{"temperature": 1} | params), CONFIG, 256)
    rows = jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), row)
    return rows.replace(key=np.random.default_rng(0).integers(2**32, size=(count, 2), dtype="u4"))


@jax.jit
def speculate(target, draft, settings, greedy_draft=False, vocab=None):
    """One draft from the logits `draft`, verified against the logits `target`."""
    count = len(settings.key)
    lengths, tokens = jnp.zeros(count, jnp.int32), jnp.zeros((count, 4), jnp.int32)
    rows = jnp.broadcast_to(draft, (count, 1, draft.shape[-1]))
    columns, logits = sample_draft(rows, settings, lengths[:, None] + 1)
    if greedy_draft is None:
        columns, logits = rows.argmax(axis=-1), None
    ids = columns if vocab is None else vocab[columns]
    proposal = Draft(ids, jnp.ones((count, 1), bool), logits, vocab)
    target = jnp.broadcast_to(target, (count, 2, target.shape[-1])).astype(jnp.float32)
    return verify(Policy(), Trial(proposal, tokens, lengths, settings), target, depth=1), ids


def assert_frequencies(tokens, p):
    p, counts = np.asarray(p, float), np.bincount(np.ravel(tokens), minlength=len(p))
    assert len(counts) == len(p)
    assert not counts[p == 0].any()
    assert stats.chisquare(counts[p > 0], p[p > 0] / p.sum() * counts.sum()).pvalue > 1e-3


def processed(p, temperature=1, top_k=None, top_p=1, min_p=0):
    """The definition of the settings, by sorting."""
    p = np.asarray(p, np.float64) ** (1 / temperature)
    if top_k:
        p = np.where(p >= np.sort(p)[-top_k], p, 0)
    if top_p < 1:
        order = np.argsort(-p)
        needed = np.searchsorted(np.cumsum(p[order]) / p.sum(), top_p - 1e-9)
        p = np.where(p >= p[order[needed]], p, 0)
    p = np.where(p >= min_p * p.max(), p, 0)
    return p / p.sum()


def test_a_greedy_draft_is_not_checked_against_its_softmax():
    p, q = np.log([0.5, 0.3, 0.2]), np.log([0.4, 0.35, 0.25])
    verdict, _ = speculate(p, q, settings_for(DRAWS), greedy_draft=None)
    assert_frequencies(verdict.tokens[:, 0], np.exp(p))
    assert verdict.accepted.mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "params",
    [
        {"top_k": 2},
        {"top_p": 0.7},
        {"temperature": 0.5},
        {"top_k": 2, "top_p": 0.7},
        {"min_p": 0.3},
    ],
)
def test_drafts_are_checked_against_what_they_were_drawn_from(params, dtype):
    p, q = (jnp.log(jnp.array(x, dtype)) for x in ([0.2, 0.6, 0.1, 0.1], [0.3, 0.3, 0.2, 0.2]))
    verdict, _ = speculate(p, q, settings_for(DRAWS, **params))
    expected = processed(np.exp(np.asarray(p, float)), **params)
    if np.count_nonzero(expected) > 1:
        assert_frequencies(verdict.tokens[:, 0], expected)
    else:
        assert (verdict.tokens[:, 0] == expected.argmax()).all()


def test_the_draft_and_the_correction_do_not_share_noise():
    p, q = np.log([0.1, 0.5, 0.4]), np.log([0.6, 0.35, 0.05])
    verdict, _ = speculate(p, q, settings_for(DRAWS))
    assert_frequencies(verdict.tokens[:, 0], np.exp(p))
    assert verdict.accepted.mean() == pytest.approx(0.1 + 0.35 + 0.05, abs=0.01)


def test_a_token_outside_the_drafters_vocabulary_keeps_its_rate():
    p = np.array([2, 1, 1, 1, 1, 2, 1, 9, 1, 1]) / 20
    verdict, drafted = speculate(
        np.log(p), np.zeros(3), settings_for(DRAWS), vocab=jnp.array([0, 5, 9])
    )
    assert np.unique(drafted).tolist() == [0, 5, 9]
    assert_frequencies(verdict.tokens[:, 0], p)


@pytest.mark.parametrize("greedy_draft", [False, None])
def test_every_way_to_turn_top_k_off_samples_the_whole_distribution(greedy_draft):
    p = np.random.default_rng(0).dirichlet(np.full(131, 5))
    kinds = [{"temperature": 0}, *({"top_k": k} for k in (None, 0, -1, 131, 132))]
    rows = [settings_for(4000, **kind) for kind in kinds]
    settings = jax.tree.map(lambda *x: np.concatenate(x), *rows)
    verdict, _ = speculate(np.log(p), np.log(p[::-1]), settings, greedy_draft)
    first, *others = verdict.tokens[:, 0].reshape(len(kinds), -1)
    assert (first == p.argmax()).all()
    for tokens in others:
        assert_frequencies(tokens, p)


def mixed_requests(vocab):
    """Logits and settings whose cut-offs fall inside the shortlist, at its end and beyond it."""
    rng, config = np.random.default_rng(vocab), dataclasses.replace(CONFIG, vocab_size=vocab)
    kinds = itertools.product([None, 1, 7, 64, 65, 120], [1e-40, 0.3, 0.9, 1], [0.5, 2])
    params = [dict(zip(("top_k", "top_p", "temperature"), kind, strict=True)) for kind in kinds]
    logits = rng.normal(size=(len(params), 4, vocab)).astype(np.float32) * 3
    logits[:, 1] = logits[:, 1].round()  # ties, and both zeros
    logits[:, 2] = np.sort(logits[:, 2]) - 40  # the best are neighbours, and negative
    logits[:, 3, 5:] = -np.inf  # fewer than k
    rows = [Settings.of([0], SamplingParams(**one), config, 256) for one in params]
    return logits, params, Settings.stack(rows)


@pytest.mark.parametrize(("vocab", "platform"), [(131, "cpu"), (20_011, "cpu"), (2500, "gpu")])
def test_cut_offs_equal_those_found_by_sorting(vocab, platform, monkeypatch):
    monkeypatch.setattr(cutoffs, "target_device", lambda: SimpleNamespace(platform=platform))
    if platform == "gpu":  # The reference then stands in for the kernel.
        monkeypatch.setattr(cutoffs, "top_k_implementation", lambda *_: Choice("mosaic_gpu"))
    logits, params, settings = mixed_requests(vocab)
    warped = np.asarray(jax.jit(warp)(logits, settings))
    for rows, found, one in zip(logits, warped, params, strict=True):
        expected = np.array([processed(np.exp(row.astype(float)), **one) for row in rows])
        np.testing.assert_array_equal(np.isfinite(found), expected > 0, err_msg=str(one))
        np.testing.assert_allclose(special.softmax(found, axis=-1), expected, atol=1e-5)


@pytest.mark.parametrize("vocab", [7, 256, 1500])
def test_the_likeliest_id_is_the_first_of_the_highest(vocab):
    logits, _, _ = mixed_requests(vocab)
    logits[0, 0], logits[1, 0] = -np.inf, np.nan
    np.testing.assert_array_equal(jax.jit(likeliest)(logits), logits.argmax(axis=-1))


def test_a_batch_mate_that_needs_the_search_changes_no_cut_off():
    logits, params, settings = mixed_requests(1500)
    # The first group needs no pass over the unlisted logits either: it has no rows with ties.
    for counts, rows in ((1, 7), np.s_[::2]), ((1, 7, 64), np.s_[:]):
        (listed,) = np.nonzero([one["top_k"] in counts for one in params])
        alone = jax.jit(warp)(*jax.tree.map(itemgetter(listed), (logits[:, rows], settings)))
        np.testing.assert_array_equal(alone, jax.jit(warp)(logits, settings)[listed][:, rows])


def test_logits_split_over_a_mesh_give_the_same_draws():
    @jax.jit
    def draw(logits, settings):
        return sample(warp(logits, settings), settings, jnp.ones((48, 4), int), Purpose.CORRECT)

    logits, _, settings = mixed_requests(1500)
    split = jax.NamedSharding(specdec.make_mesh(dp=2, tp=2), jax.P("dp", None, "tp"))
    found = draw(jax.device_put(logits, split), settings)
    np.testing.assert_array_equal(found, draw(logits, settings))


def test_a_drafts_rough_cut_off_keeps_all_that_the_exact_one_does_and_little_more():
    rng = np.random.default_rng(0)
    logits = rng.permuted(np.tile(-2 * np.log(np.arange(1.0, 20_012)), (50, 1, 1)), axis=-1)
    settings = settings_for(50, top_k=50, top_p=0.9)
    exact, rough = (np.isfinite(warp(logits, settings, exact=flag)) for flag in (True, False))
    assert (rough >= exact).all()
    assert np.median(rough.sum(axis=-1)) == np.median(exact.sum(axis=-1)) == 5


def test_draws_follow_the_distribution_across_and_within_groups():
    p = np.zeros(300)
    p[[0, 127, 128, 299]], p[130:256] = (0.2, 0.1, 0.05, 0.15), 0.5 / 126
    with np.errstate(divide="ignore"):
        logits = np.broadcast_to(np.log(p), (20_000, 1, 300))
    positions = np.ones((20_000, 1), int)
    assert_frequencies(sample(logits, settings_for(20_000), positions, Purpose.CORRECT), p)
    greedy = settings_for(20_000, temperature=0)
    assert not sample(logits, greedy, positions, Purpose.CORRECT).any()  # not the heaviest group's


def test_a_tiny_temperature_is_greedy_and_not_nan():
    settings, logits = settings_for(50, temperature=1e-30), jnp.array([[[1.0, 30.0, 29.9]]] * 50)
    tokens = sample(warp(logits, settings), settings, jnp.ones((50, 1), int), Purpose.CORRECT)
    assert (tokens == 1).all()


def test_tokens_stay_in_the_support_and_nan_is_flagged():
    p = np.zeros(131)
    p[:3] = 0.5, 0.3, 0.2
    with np.errstate(divide="ignore"):
        logits = np.log(p)
    assert_frequencies(speculate(logits, np.zeros(131), settings_for(9000))[0].tokens[:, 0], p)

    same, _ = speculate(logits, logits, settings_for(9000))
    assert (same.accepted == 1).all()
    assert_frequencies(same.tokens, p)

    rows = np.tile(logits, (4, 2, 1))
    clean, _ = speculate(rows, logits, settings_for(4))
    rows[2] = np.nan
    spoiled, _ = speculate(rows, logits, settings_for(4))
    assert spoiled.sound[:, 0].tolist() == [True, True, False, True]
    np.testing.assert_array_equal(np.delete(spoiled.tokens, 2, 0), np.delete(clean.tokens, 2, 0))


def joint_p_value(target, drafter, **params):
    """Tests the three tokens after the first, which is where the rounds begin."""
    prompt, vocab, count = [0, 1, 2, 0, 1], target.config.vocab_size, 4000
    settings = SamplingParams(max_new_tokens=4, seed=0, **params)
    prompts, layout = [prompt] * count, Layout(page_size=4)
    state = specdec.init(target, drafter, prompts, settings, draft_tokens=2, layout=layout)
    state, log = jax.jit(specdec.decode, static_argnums=3)(target, drafter, state, 3)
    assert set(np.unique(log.accepted[0])) == {0, 1, 2}

    texts = np.array([prompt + list(t) for t in itertools.product(range(vocab), repeat=4)])
    logits = jax.jit(lambda model: model.logits(model.uncached(texts).hidden))(target)
    p = np.apply_along_axis(processed, -1, np.exp(np.asarray(logits[:, 4:8], float)), **params)
    joint = np.take_along_axis(p, texts[:, 5:, None], -1).prod(axis=(1, 2))
    expected = count * joint.reshape(vocab, -1).sum(axis=0)
    codes = np.ravel_multi_index(np.asarray(state.requests.tokens[:, 6:9]).T, (vocab,) * 3)
    found = np.bincount(codes, minlength=vocab**3)
    if found[expected == 0].any():
        return 0.0
    bins = np.where(expected < 10, expected.argmax(), np.arange(len(found)))  # rare ones are pooled
    found, expected = np.bincount(bins, found), np.bincount(bins, expected)
    return stats.chisquare(found[expected > 0], expected[expected > 0]).pvalue


# One of each way of drawing: EAGLE and MTP draw as EAGLE-3 does, whatever the target's attention.
@pytest.mark.parametrize(
    "name", slow_unless(["eagle3"], ["eagle3", "model", "dflash", "dspark", "ngram", "tree"])
)
def test_three_sampled_tokens_have_the_targets_joint_distribution(name):
    assert joint_p_value(*pair(name, vocab_size=5), temperature=1.5, top_k=4, top_p=0.95) > 1e-3


@pytest.mark.slow
def test_the_joint_test_fails_a_biased_sampler(monkeypatch):
    honest = Context.choose

    def argmax_reported_as_a_draw(self, logits, index):
        return logits.argmax(axis=-1), honest(self, logits, index)[1]

    monkeypatch.setattr(Context, "choose", argmax_reported_as_a_draw)
    jax.clear_caches()
    biased = joint_p_value(*pair("eagle", vocab_size=5), temperature=1.5, top_k=4, top_p=0.95)
    assert biased < 1e-9
