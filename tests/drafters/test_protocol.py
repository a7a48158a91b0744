"""A user's drafter that bends the protocol cannot change the output."""

import jax.numpy as jnp
import pytest

from specdec import Draft, Drafter, SpecdecError
from specdec.testing import tiny_target
from tests.helpers import engine_for, greedy, prompts_of

TARGET = tiny_target(layers=1)
(PROMPT,) = prompts_of(5)
TEXT = PROMPT + greedy(TARGET, PROMPT, 40)


class Oracle(Drafter):
    """Always right, with four drafts however many are wanted. It claims to write nothing."""

    def __init__(self, as_tree):
        self.as_tree, self.flag = as_tree, jnp.array(True)

    def reach(self, draft_tokens):
        return 0

    def propose(self, target, caches, carry, context):
        ahead = jnp.tile(jnp.arange(4), (len(context.lengths), 1))
        tokens = jnp.array(TEXT)[context.lengths[:, None] + 1 + ahead]
        return Draft(tokens, ahead >= 0, parents=ahead - 1 if self.as_tree else None), caches


def test_neither_a_short_reach_nor_a_tree_too_deep_changes_the_output():
    engine = engine_for(TARGET, Oracle(True), draft_tokens=2, rounds_per_call=1, overlap=False)
    (result,) = engine.generate([engine.prefill(PROMPT, max_new_tokens=31)])
    assert result.token_ids == TEXT[5:36]
    assert result.acceptance_length == 3


def test_a_chain_of_the_wrong_length_is_refused():
    with pytest.raises(SpecdecError, match="chain of 4, but draft_tokens is 2"):
        engine_for(TARGET, Oracle(False), draft_tokens=2).generate([PROMPT])
