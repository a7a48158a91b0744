"""Block verification and adaptive lengths keep the law of the output. Near misses do not."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from specdec import (
    BlockVerification,
    Engine,
    Handoff,
    ModelDrafter,
    Policy,
    SamplingParams,
    init,
    step,
)
from specdec.engine import tuner
from specdec.testing import check_policy
from specdec.testing.policies import Markov

pytestmark = pytest.mark.slow

# A drafter that is too sure of one token, which makes a bias show in a few thousand requests.
TABLE, GUESSES = np.array([[[0, 0.2], [0.1, 0]], [[1.5, 0], [1.4, 0]]])
TOKENS = 6
SETTINGS = {"temperature": 1, "max_new_tokens": TOKENS}


class StaleNoise(BlockVerification):
    keyed_by_round = False


class StaleDrafts(StaleNoise):
    """Only the uniforms are new in each round."""

    def accept(self, trial, odds):
        return super().accept(replace(trial, settings=trial.settings.keyed_by(trial.lengths)), odds)


class UnweightedResidual(BlockVerification):
    def accept(self, trial, odds):
        return super().accept(trial, odds)[0], odds.residual


class BlindToShortChains(BlockVerification):
    """Gives the last slot's rule to the last slot, not to the last valid one."""

    def accept(self, trial, odds):
        whole = trial.draft.replace(valid=jnp.ones_like(trial.draft.valid))
        q = replace(trial, draft=whole).odds(jnp.log(odds.p)).q
        return super().accept(trial, odds._replace(q=q))


def confidence(draft):
    """Of the drafter in each token that it drew."""
    if draft.logits is None:
        return jnp.full(draft.tokens.shape, 0.5)
    return jnp.take_along_axis(jax.nn.softmax(draft.logits), draft.tokens[..., None], 2)[..., 0]


class OwnConfidence(Policy):
    def limit(self, trial):
        return jnp.cumprod(confidence(trial.draft) > 0.35, axis=1).sum(axis=1)


class BestOfThisRound(Policy):
    """Each slot's survival reads only the tokens before it, but the argmax reads every slot."""

    def limit(self, trial):
        before = jnp.pad(trial.draft.tokens[:, :-1], ((0, 0), (1, 0)))
        survival = jnp.cumprod(jnp.where(before == 0, 0.9, 0.0).at[:, 0].set(0.5), axis=1)
        tokens = 1 + jnp.pad(survival.cumsum(axis=1), ((0, 0), (1, 0)))
        return (tokens / jnp.array([1, 1.6, 1.7, 1.8])).argmax(axis=1)


class OldConfidence(Policy):
    """Verifies all or none, as the last round's second draft decides."""

    def init_state(self, batch):
        return jnp.ones(batch, bool)

    def limit(self, trial):
        return 3 * trial.state

    def update(self, trial, tokens, added):
        return trial.draft.tokens[:, 1] == 0 if trial.draft.tokens.size else trial.state


class OldConfidenceStaleNoise(OldConfidence):
    keyed_by_round = False


def test_block_verification_keeps_more_drafts_than_the_standard_rule():
    def kept(policy):
        target, drafter = Markov(TABLE), ModelDrafter(Markov(GUESSES))
        params = SamplingParams(**SETTINGS)
        state = init(target, drafter, [[0]] * 2000, params, policy=policy, draft_tokens=3)
        return jax.jit(step)(target, drafter, state)[1].accepted

    gain = stats.ttest_ind(kept(BlockVerification()), kept(Policy()), alternative="greater")
    assert gain.pvalue < 1e-4


def name(policy):
    return type(policy).__name__


@pytest.mark.parametrize("policy", [BlockVerification(), OldConfidence()], ids=name)
def test_a_sound_rule_passes(policy):
    check_policy(policy, draws=30_000)


BIASED = [StaleNoise, StaleDrafts, UnweightedResidual, BlindToShortChains]
BIASED += [OwnConfidence, BestOfThisRound, OldConfidenceStaleNoise]


@pytest.mark.parametrize("policy", [kind() for kind in BIASED], ids=name)
def test_a_biased_one_fails(policy):
    with pytest.raises(AssertionError, match=r"biased .*, with drawn drafts"):
        check_policy(policy)


def chance_of(results):
    """That outputs differ so much from the chain's own law, in the tokens that rounds gave."""
    p, texts = special.softmax(TABLE, axis=1), np.array([*itertools.product(range(2), repeat=4)])
    law = np.linalg.matrix_power(p, 3)[0, texts[:, 0]] * p[texts[:, :-1], texts[:, 1:]].prod(axis=1)
    numbers = np.array([result.token_ids[2:] for result in results]) @ 2 ** np.arange(4)[::-1]
    return stats.chisquare(np.bincount(numbers, minlength=len(law)), law * len(results)).pvalue


def engine_with(**options):
    sizes = {"batch_size": 256, "page_size": 4, "max_length": 16, "prefill_tokens": 4096}
    return Engine(Markov(TABLE), ModelDrafter(Markov(GUESSES)), **sizes | options)


def interrupted(engine, count=3000, handed_off=200):
    """The results of seeds from 0 on, preempted now and then. The first were handed off."""
    sent = (engine.prefill([0], seed=seed, **SETTINGS).to_bytes() for seed in range(handed_off))
    results = engine.generate([*map(Handoff.from_bytes, sent)]) if handed_off else []

    jobs = [engine.submit([0], seed=seed, **SETTINGS) for seed in range(handed_off, count)]
    steps, preempted = itertools.count(), 0
    while events := engine.step():
        preempted += sum(event.kind == "preempted" for event in events)
        if next(steps) % 4 == 0:
            engine.update_weights()
    assert preempted > 100
    return results + [job.result() for job in jobs]


def test_through_preemption_and_hand_off_block_verification_is_exact():
    engine = engine_with(policy=BlockVerification(), draft_tokens=3)
    results = interrupted(engine)
    assert chance_of(results) > 1e-5
    # Rounds begin where they would have, so a seed even gives the same tokens.
    unbroken = [engine.submit([0], seed=seed, **SETTINGS) for seed in range(1000)]
    assert [job.result().token_ids for job in unbroken] == [x.token_ids for x in results[:1000]]


def test_there_too_stale_noise_shows():
    engine = engine_with(policy=StaleNoise(), draft_tokens=3)
    assert chance_of(interrupted(engine, handed_off=0)) < 1e-5


def test_through_preemption_and_hand_off_auto_is_exact(monkeypatch):
    monkeypatch.setattr(tuner, "_TRYING", 1.0)
    results = interrupted(engine_with(draft_tokens="auto"))
    assert {len(one.drafted) for result in results for one in result.trace} >= {0, 2, 3}
    assert chance_of(results) > 1e-6
