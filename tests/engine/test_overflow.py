"""A token that overflows float16 ends a request only where plain decoding would meet it."""

import jax.numpy as jnp
import numpy as np
import pytest

from specdec import make_mesh
from specdec.memory.overflow import safe_to_store
from specdec.testing import tiny_target
from tests.helpers import engine_for, prompts_of, slow_unless
from tests.overflows import HUGE, VOCAB, Insisting, make_overflow

(PROMPT,) = prompts_of(9, vocab=VOCAB, seed=2)


def overflowing(family, token):
    return make_overflow(tiny_target(family, vocab_size=VOCAB, layers=3, dtype=jnp.float16), token)


FAMILIES = ("llama", "deepseek_v3", "deepseek_v32")
CASES = [("llama", False), ("llama", True), ("deepseek_v3", False), ("deepseek_v32", True)]


@pytest.mark.parametrize(("family", "tree"), slow_unless([("llama", False)], CASES))
def test_a_rejected_draft_that_overflows_changes_nothing(family, tree):
    target = overflowing(family, HUGE)
    (plain,) = engine_for(target, None).generate([PROMPT], max_new_tokens=8)
    (result,) = engine_for(target, Insisting(HUGE, tree)).generate([PROMPT], max_new_tokens=8)
    assert (result.token_ids, result.finish_reason) == (plain.token_ids, "length")
    assert result.trace[0].drafted == [HUGE] * 3


@pytest.mark.parametrize(
    ("family", "ranks"),
    slow_unless([("llama", 1)], [("llama", 1), ("deepseek_v3", 1), ("deepseek_v32", 2)]),
)
def test_an_overflow_inside_a_prompt_ends_that_request_alone(family, ranks):
    mesh = make_mesh(cp=ranks) if ranks > 1 else None
    engine = engine_for(overflowing(family, HUGE), Insisting(HUGE, tree=False), mesh=mesh)
    prefix = PROMPT * 2
    # The first takes two passes. The earlier has the overflow, and pages that the last shares.
    prompts = [[*prefix, HUGE, *prefix], [HUGE, *PROMPT], prefix]
    *spoilt, sound = engine.generate(prompts, max_new_tokens=8)
    assert [(r.token_ids, r.finish_reason) for r in spoilt] == [([], "error")] * 2
    assert (len(sound.token_ids), sound.finish_reason, sound.cached_tokens) == (8, "length", 16)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_no_cache_an_overflow_spoils_the_rows_from_its_own_on(family):
    hidden = overflowing(family, HUGE).uncached(jnp.array([[*PROMPT, HUGE, *PROMPT]])).hidden
    assert jnp.isnan(hidden[0]).any(axis=1).tolist() == [False] * 9 + [True] * 10


def test_a_value_that_overflows_alone_is_not_hidden():
    values = jnp.float16([[1, jnp.inf], [2, 3]])
    keys, values = safe_to_store({"keys": jnp.ones_like(values), "values": values}).values()
    np.testing.assert_array_equal(keys, [[1, np.nan], [1, 1]])
    np.testing.assert_array_equal(values, [[1, 0], [2, 3]])


@pytest.mark.parametrize("tree", slow_unless([False], [False, True]))
def test_an_accepted_draft_that_overflows_ends_the_request_after_it(tree):
    (whole,) = engine_for(overflowing("llama", HUGE), None).generate([PROMPT], max_new_tokens=8)
    token = whole.token_ids[2]
    assert token not in PROMPT + whole.token_ids[:2]
    engine = engine_for(overflowing("llama", token), Insisting(token, tree))
    (result,) = engine.generate([PROMPT], max_new_tokens=8)
    assert (result.token_ids, result.finish_reason) == (whole.token_ids[:3], "error")
    assert result.trace[-1].accepted == 1
