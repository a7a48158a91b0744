"""Saving drafters and using targets of a user's own classes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specdec import Drafter, NGram, Target, load_drafter, save_drafter
from specdec.checkpoints import save_target
from specdec.drafters.eagle3 import Eagle3
from specdec.families.target import TargetConfig
from specdec.testing import tiny_drafter
from specdec.testing.tiny import randomized
from tests.checkpoints.helpers import assert_same_weights, refused


class Table(Target):
    def __init__(self, depth=2, family="table"):
        config = TargetConfig(family=family, vocab_size=67, hidden=32, depth=depth, max_length=64)
        super().__init__(config, ())
        self.table = nnx.Param(jnp.asarray(np.random.default_rng(0).random((67, 32), "f")))

    def embed_tokens(self, tokens):
        return self.table[...][tokens]

    @property
    def head(self):
        return self.table[...]


class Mine(Drafter):
    def __init__(self, seed, width=3, taps=(1,)):
        rng, self.taps = np.random.default_rng(seed), taps
        self.weight = nnx.Param(jnp.asarray(rng.random((width, 2), "f")))
        self.tied = self.weight
        self.parts = nnx.List([nnx.BatchStat(jnp.asarray(rng.integers(99, size=4, dtype="i2")))])
        self.bare = jnp.asarray(rng.random(9) < 0.5)
        self.on_host = nnx.Variable(rng.integers(2**40, size=2))
        self.steps = nnx.Variable(seed)
        self.key = nnx.Variable(jax.random.key(seed))


def values(drafter):
    leaves = jax.tree.leaves(drafter)
    return [x if isinstance(x, int) else (type(x), x.dtype, repr(x)) for x in leaves]


@pytest.fixture
def saved(tmp_path):
    return save_drafter(Mine(1), Table(), tmp_path)


def test_every_kind_of_variable_comes_back_in_a_copy(saved):
    like = Mine(2)
    drafter, _ = load_drafter(saved, Table(), like=like)
    assert type(drafter) is Mine
    assert values(drafter) == values(Mine(1)) != values(like) == values(Mine(2))
    assert drafter.tied is drafter.weight


@pytest.mark.parametrize(
    ("depth", "like", "words"),
    [
        (2, lambda: None, ["Mine", "like="]),
        (2, lambda: Mine, ["instance"]),
        (2, lambda: Mine(2, width=4), ["(3, 2)", "(4, 2)"]),
        (2, lambda: Mine(2, taps=(2,)), ["taps"]),
        (3, lambda: Mine(2), ["another target"]),
    ],
)
def test_what_does_not_match_is_refused(depth, like, words, saved):
    target, like = Table(depth), like()
    with refused(*words):
        load_drafter(saved, target, like=like)


def test_a_drafter_without_weights_comes_back_but_takes_no_others(saved):
    with refused("unknown tensor"):
        load_drafter(save_drafter(Mine(1, taps=()), Table(), saved), Table(), like=NGram())
    again, _ = load_drafter(save_drafter(NGram(), Table(), saved), Table(), like=NGram())
    assert type(again) is NGram


def test_a_subclass_of_a_published_method_is_never_taken_for_it(tmp_path):
    class Variant(Eagle3):
        pass

    config = tiny_drafter("eagle3", Table()).config
    old, like = (randomized(lambda rngs: Variant(config, rngs=rngs), seed) for seed in (1, 2))
    save_drafter(old, Table(), tmp_path)
    with refused("Variant"):
        load_drafter(tmp_path, Table())
    assert_same_weights(load_drafter(tmp_path, Table(), like=like)[0], old)


@pytest.mark.parametrize("format", ["speculators", "specforge"])
def test_eagle3_is_exported_for_a_target_of_ones_own(format, tmp_path):
    drafter = tiny_drafter("eagle3", Table())
    save_drafter(drafter, Table(), tmp_path, format=format)
    again, _ = load_drafter(tmp_path, Table(), like=drafter)
    assert (again.taps, again.config.layers) == (drafter.taps, drafter.config.layers)
    assert_same_weights(again.layers, drafter.layers)


@pytest.mark.parametrize("family", ["table", "gpt2"])
def test_a_target_of_ones_own_has_no_format(family, tmp_path):
    with refused("Table", "no checkpoint format"):
        save_target(Table(family=family), tmp_path)
