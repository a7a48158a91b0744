"""`check_target` passes a sound target, and names what is wrong with the others."""

import itertools

import jax.numpy as jnp
import pytest
from flax import nnx

from specdec import SpecdecError
from specdec.testing import check_target, tiny_target
from specdec.testing.tiny import randomized
from tests.own import Hybrid, hybrid


@pytest.mark.slow
def test_a_target_with_every_kind_of_memory_passes():
    check_target(hybrid())


@pytest.mark.slow
def test_the_built_in_gpt2_passes():
    check_target(tiny_target("gpt2", layers=1))


def faulty(change):
    """The hybrid, with `change(self, states, view, caches)` applied to what it returns."""

    class Faulty(Hybrid):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.seen = nnx.Variable(jnp.zeros(16))

        def forward(self, tokens, view, caches):
            states, written = super().forward(tokens, view, caches)
            return change(self, states, written, caches)

    return randomized(Faulty)


def adding(term):
    return lambda self, states, written, _: ([*states[:-1], states[-1] + term(states[0])], written)


def remembering(self, states, written, _):
    self.seen[...] += states[0].mean(axis=(0, 1))
    return states, written


CALLS = itertools.count()
FAULTS = {
    "the next row": (adding(lambda x: jnp.roll(x, -1, axis=1)), "looks ahead"),
    "the whole pass": (adding(lambda x: x.mean(axis=1, keepdims=True)), "looks ahead"),
    "a row's index": (adding(lambda x: jnp.arange(x.shape[1])[:, None] / 9), "ignores positions"),
    "earlier rows": (adding(lambda x: x.cumsum(axis=1)), "outside its declared memory: a row"),
    "batch mates": (adding(lambda x: x[::-1]), "outside its declared memory: a row"),
    "a global": (adding(lambda x: next(CALLS)), "outside its declared memory: a second pass"),
    "a variable": (remembering, "outside its declared memory: forward changes"),
    "a cache that is dropped": (lambda _, states, __, given: (states, given), "layer 0 declares"),
}


@pytest.mark.parametrize(("change", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named(change, reason):
    with pytest.raises(AssertionError, match=reason):
        check_target(faulty(change))


def test_too_few_states_are_refused():
    with pytest.raises(SpecdecError, match=r"depth \+ 2 states"):
        check_target(faulty(lambda _, states, written, __: (states[-1:], written)))
