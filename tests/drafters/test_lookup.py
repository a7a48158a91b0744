"""The lookup head against a search in Python, in chains, in trees and in training."""

import jax
import numpy as np
import pytest
from flax import nnx

import specdec
from specdec import Layout, SamplingParams, Tree, load_drafter, save_drafter, testing
from specdec.drafters.lookup import Match
from specdec.testing.reference import reference_draft
from specdec.train import Example, forward
from specdec.train.batches import pack
from tests.helpers import greedy_init, pair

LONGEST = 3
# The drafter lacks every id that is 1 more than a multiple of 4.
TEXT = [2, 3, 5, 9, 4, 8, 3, 6, 7, 2, 3]


def search(known, drafted=()):
    """The token after the latest longest match that ends before the anchor, and its length."""
    text = [*known, *drafted]
    for length in range(LONGEST, 0, -1):
        for end in range(len(known) - 1, length - 1, -1):
            if known[end - length : end] == text[-length:]:
                return known[end], length
    return None, 0


def models(bonus):
    target, drafter = pair("llama/eagle3")
    drafter = drafter.with_lookup(LONGEST)
    drafter.lookup.bias = nnx.Param(np.float32(bonus) + np.zeros(2 * LONGEST, "f"))
    return target, drafter


def test_training_matches_within_a_document_and_up_to_the_anchor():
    rng = np.random.default_rng(0)
    documents = [rng.integers(3, size=size).tolist() for size in (14, 18)]
    batch = pack([[Example.of((), text) for text in documents]], 32, 30, rng)
    found = jax.device_get(jax.jit(forward.matches, static_argnums=(1, 2))(batch, 4, LONGEST))
    seen = set()
    for index, anchor in enumerate(batch.anchors[0]):
        text, at = documents[int(anchor >= 14)], batch.positions[0, anchor]
        for depth in range(min(4, len(text) - at)):
            token, length = search(text[: at + 1], text[at + 1 : at + 1 + depth])
            assert found.length[0, index, depth] == length
            assert token in (None, found.token[0, index, depth])
            seen.add(length)
    assert seen == {0, 1, 2, 3}


def test_only_the_matched_token_gains_and_by_the_bonus_of_its_case():
    target, drafter = models(np.arange(10, 16))
    state = np.random.default_rng(0).standard_normal((3, 32), "f4")
    match = Match(token=np.array([4, 5, 5]), length=np.array([1, 3, 0]))
    logits, ids = jax.jit(type(drafter).pointed)(drafter, target, state, match)

    wanted, vocab = np.array(drafter.logits(target, state)), np.tile(drafter.vocab, (3, 1))
    wanted[0, vocab[0] == 4] += 11
    wanted[1, -1], vocab[1, -1] = target.logits(drafter.norm(state))[1, 5] + 14, 5
    np.testing.assert_allclose(logits, wanted, atol=1e-5)
    np.testing.assert_array_equal(ids, vocab)


@pytest.mark.parametrize("params", [None, SamplingParams(temperature=1, seed=0)])
def test_a_trusting_head_copies_tokens_that_the_drafter_lacks(params):
    draft = reference_draft(*models(50), TEXT, 4, params)
    assert draft.tokens.tolist() == draft.logits.argmax(-1).tolist() == [[5, 9, 4, 8]]
    assert draft.vocab is None


@pytest.mark.slow
def test_each_branch_of_a_tree_has_its_own_match():
    target, drafter = models(50)
    tree, layout = Tree(drafter, width=2, nodes=6), Layout(page_size=128)
    state = greedy_init(target, tree, [list(range(67))], draft_tokens=2, layout=layout)
    drafted = jax.jit(specdec.step)(target, tree, state)[1].drafted[0].tolist()
    first, second = drafted[:2]
    assert [first, drafted[2], drafted[4]] == [
        state.requests.tokens[0, 67] + 1,
        first + 1,
        second + 1,
    ]


@pytest.mark.slow
def test_it_keeps_the_protocol():
    target, drafter = pair("llama/eagle3", vocab_size=7, layers=1)
    testing.check_drafter(target, drafter.with_lookup(LONGEST), draft_tokens=2)


def test_it_is_saved_for_specdec_alone_or_left_out_of_a_format(tmp_path):
    target, drafter = models(np.arange(6))
    with pytest.warns(UserWarning, match="cannot state this drafter's lookup"):
        loaded, _ = load_drafter(save_drafter(drafter, target, tmp_path), target)
    assert (loaded.recall, loaded.lookup.bias[...].tolist()) == (LONGEST, list(range(6)))
    with pytest.warns(UserWarning, match="no lookup head, so it is left out"):
        save_drafter(drafter, target, tmp_path, format="speculators")
    assert load_drafter(tmp_path, target)[0].lookup is None
    assert drafter.lookup is not None
