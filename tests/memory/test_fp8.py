"""A cache of one byte a number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import Handoff, Layout, SpecdecError, Tree, make_mesh
from specdec.memory import fp8
from specdec.memory.tokens import Tokens
from specdec.testing import tiny_drafter, tiny_target
from tests.engine.test_handoff import MODELS, VERSION_1
from tests.helpers import ATOL, accepted_counts, engine_for, paged, prompts_of, slow_unless

MEMORY = Tokens.of({"keys": (1, 4), "values": (1, 4)})


@pytest.mark.parametrize("tree", [False, True])
def test_what_is_beyond_the_range_saturates_and_nan_goes_to_the_key(tree):
    cache = paged([MEMORY], [[1]], Layout(page_size=2, cache_dtype="fp8"))
    keys, values = [465, -1e30, 1, np.inf], [-np.inf, 1e5, np.nan, 0.3]

    @jax.jit
    def stored(entries):
        start, one = jnp.array([0]), jnp.array([1])
        if tree:
            view = cache.tree(start, one > 0, jnp.ones((1, 1, 1), bool), rows=1)
        else:
            view = cache.chain(start, one, rows=1)
        staged = (view.write(cache.layers[0], entries),)
        return cache.commit(staged, start, start[None], one).layers[0].stored

    pages = stored({"keys": jnp.float32([[[keys]]]), "values": jnp.float32([[[values]]])})
    assert pages["keys"].dtype == pages["values"].dtype == fp8.DTYPE
    np.testing.assert_array_equal(np.float32(pages["keys"])[1, 0], [448, -448, np.nan, 448])
    np.testing.assert_array_equal(np.float32(pages["values"])[1, 0], [-448, 448, 0, 0.3125])


def assert_alike(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert result.token_ids == other.token_ids
        np.testing.assert_allclose(result.logprobs, other.logprobs, atol=ATOL)


CASES = [("mistral", True, 1), ("glm_moe_dsa", False, 2)]


@pytest.mark.parametrize(("family", "tree", "ranks"), slow_unless(CASES[:1], CASES))
def test_speculation_and_hand_offs_give_what_plain_decoding_does_on_that_cache(family, tree, ranks):
    target = tiny_target(family, vocab_size=6)  # so few that a random drafter is often right
    drafter, prompts = tiny_drafter("mtp", target), prompts_of(1, 6, 35, vocab=6)
    plain = engine_for(target, None, cache_dtype="fp8").generate(prompts, max_new_tokens=20)

    drafter = Tree(drafter, width=2, nodes=6) if tree else drafter
    mesh = make_mesh(cp=ranks) if ranks > 1 else None
    engine = engine_for(target, drafter, cache_dtype="fp8", mesh=mesh, prefix_cache=False)
    results = engine.generate(prompts, max_new_tokens=20)
    assert_alike(results, plain)
    assert {0, 1} <= accepted_counts(results)

    handoff = Handoff.from_bytes(engine.prefill(prompts[-1], max_new_tokens=20).to_bytes())
    assert {x.dtype for x in handoff.entries.values()} == {np.dtype(fp8.DTYPE)}
    assert_alike(engine.generate([handoff]), plain[-1:])
    with pytest.raises(SpecdecError, match="needs cache_dtype='fp8'"):
        engine_for(target, drafter).generate([handoff])


@pytest.mark.slow
def test_a_wider_hand_off_of_format_version_1_is_rounded_on_arrival():
    handoff = Handoff.from_bytes(VERSION_1.read_bytes())
    wide, narrow = (
        engine_for(*MODELS, cache_dtype=dtype).generate([handoff])[0] for dtype in (None, "fp8")
    )
    assert narrow.token_ids[:3] == wide.token_ids[:3]
    assert 0 < abs(np.subtract(narrow.logprobs[:3], wide.logprobs[:3])).max() < 0.2


def test_a_budget_holds_a_page_for_each_byte_that_a_number_had():
    wide, narrow = (
        engine_for(tiny_target(), None, memory_budget=1 << 20, cache_dtype=dtype)._sizes.pages
        for dtype in (None, "fp8")
    )
    assert narrow // 4 == wide


def test_another_type_is_refused():
    with pytest.raises(SpecdecError, match="cache_dtype must be 'fp8' or None, got 'int8'"):
        Layout(cache_dtype="int8")
