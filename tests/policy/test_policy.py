"""A policy of one's own: its law, its state, and that it is the one that runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import BlockVerification, Handoff, Policy, SamplingParams, SpecdecError
from specdec.testing import check_policy
from specdec.testing.reference import reference_logits
from tests.helpers import engine_for, greedy, greedy_init, pair, prompts_of, scripted_pair
from tests.own import NoRepeats

PROMPTS = prompts_of(5, 18, 9)


class Textbook(Policy):
    """The standard rule by the route that a rule of one's own takes."""

    keyed_by_round = False

    def accept(self, trial, odds):
        return super().accept(trial, odds)


class LaterLenient(Policy):
    """Exact for the first draft of a round."""

    def accept(self, trial, odds):
        lenient = odds._replace(ratio=odds.ratio.at[:, 1:].multiply(1.3))
        return super().accept(trial, lenient)


class Peeking(Policy):
    def limit(self, trial):
        return jnp.where(trial.draft.tokens[:, 0] == 0, 0, 3)


class Siblings(Policy):
    """For a tree: draws from p at each node, and follows the child that has that token."""

    judges_trees = True

    def accept(self, trial, odds):
        draft, batch = trial.draft, jnp.arange(len(odds.p))
        if draft.parents is None:
            return super().accept(trial, odds)
        row, left = jnp.zeros_like(batch), odds.p
        for node, (token, parent) in enumerate(zip(draft.tokens.T, draft.parents.T, strict=True)):
            here, weights = (parent + 1 == row) & draft.valid[:, node], left[batch, row]
            kept = here & (trial.uniform[:, node] * weights.sum(axis=1) < weights[batch, token])
            left = left.at[batch, row, token].multiply(~here)
            row = jnp.where(kept, node + 1, row)
        return row, left


@pytest.mark.slow
@pytest.mark.parametrize("policy", [Policy(), Siblings()], ids=["standard", "own rule for trees"])
def test_a_sound_rule_passes_with_trees_too(policy):
    check_policy(policy, draws=20_000)


@pytest.mark.parametrize(
    ("policy", "token"),
    [
        (LaterLenient(), "[2-5]"),
        pytest.param(Peeking(), "1", marks=pytest.mark.slow),
    ],
    ids=["lenient", "a limit that reads its draft"],
)
def test_a_biased_rule_fails_from_the_token_at_which_it_shows(policy, token):
    with pytest.raises(AssertionError, match=f"biased at temperature 1.* from token {token} on"):
        check_policy(policy)


@pytest.mark.slow
def test_the_fused_rule_gives_the_tokens_of_the_written_one():
    models, params = pair("eagle3", vocab_size=5), SamplingParams(max_new_tokens=24, temperature=1)
    prompts = prompts_of(5, 9, 2, 7, vocab=5)
    fused, written = (
        jax.jit(specdec.decode, static_argnums=3)(
            *models, specdec.init(*models, prompts, params, policy=policy, draft_tokens=3), 24
        )
        for policy in (None, Textbook())
    )
    np.testing.assert_array_equal(fused[0].requests.tokens, written[0].requests.tokens)
    assert set(fused[1].accepted.ravel().tolist()) == {0, 1, 2, 3}


class Wary(Policy):
    def accept(self, trial, odds):
        return jnp.minimum(super().accept(trial, odds)[0], 1), odds.p


def test_two_engines_each_run_their_own_rule():
    models = scripted_pair("eagle", PROMPTS, script=(3,))
    engines = [engine_for(*models, policy=policy) for policy in (None, Wary())]
    for engine, accepted in [*zip(engines, (3, 1), strict=True)] * 2:
        (result,) = engine.generate(PROMPTS[:1], max_new_tokens=9)
        assert result.token_ids == greedy(models[0], PROMPTS[0], 9)
        assert {one.accepted for one in result.trace} == {accepted}


class Halving(NoRepeats):
    """Also verifies fewer drafts at every other position."""

    def limit(self, trial):
        return 3 - 2 * (trial.lengths % 2)


def without_repeats(target, prompt, count):
    output = []
    for _ in range(count):
        logits = reference_logits(target, prompt + output)[-1].copy()
        logits[output] = -np.inf
        output.append(int(logits.argmax()))
    return output


@pytest.mark.slow
def test_a_policys_state_survives_preemption_and_hand_off():
    target, drafter = pair("eagle")
    engine = engine_for(target, drafter, policy=Halving(67), cache_pages=8)
    expected = [without_repeats(target, prompt, 24) for prompt in PROMPTS]
    assert expected != [greedy(target, prompt, 24) for prompt in PROMPTS]

    jobs, kinds = [engine.submit(prompt, max_new_tokens=24) for prompt in PROMPTS], set()
    while events := engine.step():
        kinds |= {event.kind for event in events}
    assert "preempted" in kinds
    assert [job.token_ids for job in jobs] == expected
    assert {len(one.drafted) for one in jobs[0].result().trace} == {1, 3}

    handoff = Handoff.from_bytes(engine.prefill(PROMPTS[0], max_new_tokens=24).to_bytes())
    assert engine.submit(handoff).result().token_ids == expected[0]
    with pytest.raises(SpecdecError, match="policy keeps another state"):
        engine.replace(policy=None).submit(handoff)


def test_what_is_no_policy_or_keeps_a_state_that_cannot_travel_is_refused():
    class Narrow(Policy):
        def init_state(self, batch):
            return jnp.zeros(batch, jnp.int8)

    for policy, cause in (Narrow(), r"it has int8\[3\]"), (Narrow, "expected a Policy"):
        with pytest.raises(SpecdecError, match=cause):
            greedy_init(*pair("eagle"), [[1]], policy=policy)


def test_a_rule_for_chains_refuses_a_tree():
    with pytest.raises(SpecdecError, match="BlockVerification judges chains"):
        engine_for(*pair("tree"), policy=BlockVerification()).report()
