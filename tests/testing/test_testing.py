"""The checks that users get pass a sound drafter, and catch the faults that they are for."""

import jax
import jax.numpy as jnp
import pytest

import specdec
from specdec.drafters.eagle import Eagle
from specdec.testing import assert_lossless, check_drafter, tiny_drafter, tiny_target
from specdec.testing.tiny import randomized
from tests.helpers import engine_for, prompts_of

TARGET = tiny_target(layers=1, vocab_size=7)
SOUND = tiny_drafter("eagle", TARGET)


class Stale(Eagle):
    """Keeps the entries that it made from its own guesses."""

    def extend(self, target, caches, rows):
        carry, written = super().extend(target, caches, rows)
        return carry, caches if rows.tokens.shape[1] == 3 else written


class Shortsighted(specdec.Wrapper):
    def __init__(self, config, rngs):
        super().__init__(Eagle(config, rngs=rngs))
        self.lookahead = 0


class Boastful(Eagle):
    """Takes the likeliest token, and reports it as a draw."""

    def propose(self, target, caches, carry, context):
        draft, caches = super().propose(target, caches, carry, context)
        return draft.replace(tokens=draft.logits.argmax(axis=-1)), caches


class Recall(specdec.Drafter):
    """As the manual of commit ef66758 has it."""

    taps = (-1,)

    def __init__(self, target):
        entry = 1, target.config.hidden
        super().__init__(cache_spec=[{"keys": entry, "values": entry}])

    def extend(self, target, pools, rows):
        keys, values = target.embed_tokens(rows.tokens), rows.features[0]
        entries = {"keys": keys[:, :, None], "values": values[:, :, None]}
        return None, (rows.view.write(pools[0], entries),)

    def propose(self, target, pools, carry, context):
        token, tokens, logits = context.anchor, [], []
        past = context.view(-1, 1)
        for index in range(context.draft_tokens):
            state = past.gqa(target.embed_tokens(token)[:, None, None], pools[0], 8.0, None)
            token, drawn_from = context.choose(target.logits(state[:, 0, 0]), index)
            tokens, logits = [*tokens, token], [*logits, drawn_from]
        return specdec.Draft.chain(jnp.stack(tokens), jnp.stack(logits)), pools


@pytest.mark.slow
def test_a_drafter_written_from_the_first_manual_passes():
    check_drafter(TARGET, Recall(TARGET), draft_tokens=2)


def test_drafts_that_do_not_follow_their_logits_are_caught():
    drafter = randomized(lambda rngs: Boastful(SOUND.config, rngs=rngs))
    with pytest.raises(AssertionError, match="biases the output"):
        check_drafter(TARGET, drafter, draft_tokens=2)


def test_a_target_that_gives_only_nan_is_not_lossless():
    spoiled = jax.tree.map(lambda x: x * float("nan"), TARGET)
    with pytest.raises(AssertionError, match="NaN"):
        assert_lossless(engine_for(spoiled, None), prompts_of(5, vocab=7))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cause"), [(Stale, "cache-free"), (Shortsighted, "prompt 2")])
def test_a_fault_that_leaves_the_output_right_is_caught(kind, cause):
    drafter = randomized(lambda rngs: kind(SOUND.config, rngs=rngs))
    with pytest.raises(AssertionError, match=cause):
        check_drafter(TARGET, drafter, draft_tokens=2)


@pytest.mark.slow
def test_a_divergence_is_reported_with_its_place_and_margin():
    class Credulous(specdec.Policy):
        def process(self, trial, logits):
            return logits.at[:, :-1].add(1e3 * jax.nn.one_hot(trial.draft.tokens, 7))

    with pytest.raises(AssertionError, match=r"prompt 0 diverges at output token \d.*margin.* \d"):
        assert_lossless(engine_for(TARGET, SOUND, policy=Credulous()), prompts_of(5, vocab=7))
