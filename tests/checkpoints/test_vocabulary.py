"""A drafter's embedding, head and reduced vocabulary."""

import itertools

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from specdec.checkpoints import load_drafter, save_drafter
from specdec.policy.params import SamplingParams
from specdec.round.start import init
from specdec.round.step import step
from specdec.testing.tiny import tiny_target
from tests.checkpoints.helpers import ABSENT, refused, write
from tests.parity import loaded
from tests.parity.recordings import Recording, untidy

KEPT = np.array([0, 5, 9])
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


def eagle3(folder, *, reduced=True, size=67, **changes):
    """EAGLE-3 with its own embedding and head, for any target of three or more layers."""
    rows = len(KEPT) if reduced else size
    tensors = {EMBEDDING: untidy("own", (size, 32)), HEAD: untidy("own head", (rows, 32))}
    if reduced:
        tensors |= {"d2t": np.array([0, 4, 7]), "t2d": np.isin(np.arange(size), KEPT)}
    keys = {"draft_vocab_size": rows, "vocab_size": size, "num_hidden_layers": 1}
    decoder = Recording.load("eagle3").config["transformer_layer_config"] | keys
    # The tie flag comes from a copied target config, and says nothing about a drafter.
    config = {"transformer_layer_config": decoder | {"tie_word_embeddings": True}}
    return write(folder, "eagle3", tensors | changes, **config, draft_vocab_size=rows)


@pytest.mark.parametrize(
    ("embedding", "head", "tied", "reduced"), list(itertools.product([True, False], repeat=4))
)
def test_shipped_tensors_win_and_absent_ones_are_borrowed(embedding, head, tied, reduced, tmp_path):
    target = loaded.target("llama3" if tied else "qwen2")
    absent = {name: ABSENT for name, kept in [(EMBEDDING, embedding), (HEAD, head)] if not kept}
    folder = eagle3(tmp_path, reduced=reduced, **absent)
    if reduced and not head:
        with refused(HEAD, "reduced"):
            load_drafter(folder, target)
        return
    drafter, notes = load_drafter(folder, target)
    stored = load_file(folder / "model.safetensors")
    rows = stored[EMBEDDING] if embedding else target.embed_tokens.weight[...]
    np.testing.assert_array_equal(drafter.embed(target, np.arange(67)), rows)
    np.testing.assert_array_equal(drafter.head(target), stored[HEAD] if head else target.head)
    assert f"{'uses its own' if embedding else "borrows the target's"} embedding" in notes
    assert f"{'uses its own' if head else "borrows the target's"} head" in notes


def test_a_drafter_of_another_width_cannot_borrow(tmp_path):
    decoder = Recording.load("eagle3").config["transformer_layer_config"] | {"hidden_size": 16}
    config = {"transformer_layer_config": decoder, "target_hidden_size": 32}
    with refused(EMBEDDING, "cannot be borrowed", "32", "16"):
        load_drafter(
            write(tmp_path, "eagle3", {EMBEDDING: ABSENT}, **config), loaded.target("llama")
        )


@pytest.mark.parametrize("compact", [False, True])
def test_the_map_holds_offsets_and_survives_saving(compact, tmp_path):
    target = loaded.target("llama")
    drafter, _ = load_drafter(eagle3(tmp_path / "theirs"), target)
    np.testing.assert_array_equal(drafter.vocab, KEPT)
    tmp_path /= "ours"
    stored = load_file(
        save_drafter(drafter, target, tmp_path, compact=compact) / "model.safetensors"
    )
    np.testing.assert_array_equal(stored["d2t"], np.array([0, 4, 7], np.int64), strict=True)
    np.testing.assert_array_equal(np.flatnonzero(stored["t2d"]), KEPT)
    np.testing.assert_array_equal(load_drafter(tmp_path, target)[0].vocab, KEPT)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"d2t": ABSENT}, ["reduced", "d2t"]),
        ({"d2t": ABSENT, "t2d": ABSENT}, ["reduced", "d2t"]),
        ({"d2t": KEPT}, ["offsets"]),
        ({"d2t": np.zeros(3, np.int64)}, ["offsets"]),
        ({"d2t": np.array([0, 4, 65]), "t2d": ABSENT}, ["offsets"]),
        ({"d2t": np.array([1, 0, 7]), "t2d": ABSENT}, ["distinct"]),
        ({"d2t": np.array([0, 4])}, ["d2t", "(2,)"]),
    ],
)
def test_a_missing_or_wrong_map_is_refused(changes, words, tmp_path):
    with refused(*words):
        load_drafter(eagle3(tmp_path, **changes), loaded.target("llama"))


@pytest.mark.slow
def test_only_mapped_ids_are_drafted_and_the_others_keep_their_rate(tmp_path):
    target, draws = tiny_target(vocab_size=10, layers=2), 4000
    drafter, _ = load_drafter(eagle3(tmp_path, size=10), target, taps=(0, 1, 2))
    params = SamplingParams(temperature=1.0, max_new_tokens=4, seed=0)
    state = init(target, drafter, [[3, 1]] * draws, params, draft_tokens=2)
    _, info = jax.jit(step)(target, drafter, state)
    assert set(np.unique(info.drafted)) == set(KEPT)

    final = jax.jit(lambda model, tokens: model.logits(model.uncached(tokens).hidden[:, -1]))
    expected = jax.nn.softmax(final(target, state.requests.tokens[:, :3])).mean(axis=0)
    rates = np.bincount(info.tokens[:, 0], minlength=10) / draws
    assert expected[7] > 0.04
    assert (np.abs(rates - expected) < 4.5 * np.sqrt(expected / draws)).all()
