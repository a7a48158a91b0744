"""A sink is one more logit in a softmax, however many parts a view attends in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import Layout, make_mesh, train
from specdec.memory.dense import DenseView
from specdec.memory.kind import LayerCache
from specdec.memory.tokens import Tokens
from specdec.train.views import BranchView, PackedView
from tests.helpers import paged

MEMORY = Tokens.of({"keys": (1, 4), "values": (1, 4)})
LENGTH, PAST, WINDOW, SCALE = 7, 5, 4, 0.7
SINKS = np.float32([1.5, -0.5])
Q, KEYS, VALUES = (
    np.random.default_rng(seed).standard_normal((1, LENGTH, heads, 4), np.float32)
    for seed, heads in enumerate((2, 1, 1))
)


def entries(rows):
    return {"keys": jnp.asarray(KEYS[:, rows]), "values": jnp.asarray(VALUES[:, rows])}


def whole(view):
    return view, view.write(LayerCache(MEMORY), entries(np.s_[:]))


def resumed(first, second, cache):
    return second, second.write(first.write(cache, entries(np.s_[:PAST])), entries(np.s_[PAST:]))


def on_two_ranks(tree):
    with jax.ensure_compile_time_eval():
        cache = paged([MEMORY], [[3, 1]], Layout(page_size=2, mesh=make_mesh(cp=2)))
    past, rows = jnp.array([PAST]), LENGTH - PAST
    first = cache.view(jnp.array([0]), past, jnp.arange(PAST))
    if tree:
        second = cache.tree(past, jnp.array([True]), jnp.tri(rows, dtype=bool)[None], rows)
    else:
        second = cache.chain(past, jnp.array([rows]), rows)
    return resumed(first, second, cache.layers[0])


def batch():
    examples = [train.Example.of([1], [2] * (LENGTH - 1))]
    one = next(train.batches(examples, batch_size=1, length=LENGTH, anchors=1))
    return one._replace(anchors=np.array([[PAST]]))


def branch():
    view = BranchView.of(batch(), rows=LENGTH - PAST)
    return view, view.write(whole(view)[1], entries(np.s_[PAST:]))


VIEWS = {
    "dense": lambda: whole(DenseView.over(LENGTH)),
    "packed": lambda: whole(PackedView.of(batch())),
    "branch": branch,
    "chain": lambda: on_two_ranks(tree=False),
    "tree": lambda: on_two_ranks(tree=True),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_sink_counts_once(name):
    @jax.jit
    def last_row():
        view, cache = VIEWS[name]()
        q = jnp.asarray(Q[:, -view.positions.shape[1] :])
        return view.gqa(q, cache, SCALE, WINDOW, sinks=jnp.asarray(SINKS))[0, -1]

    weights = np.exp(SCALE * Q[0, -1] @ KEYS[0, -WINDOW:, 0].T)
    expected = weights @ VALUES[0, -WINDOW:, 0] / (weights.sum(axis=1) + np.exp(SINKS))[:, None]
    np.testing.assert_allclose(last_row(), expected, atol=1e-5)
