"""A Gated DeltaNet layer's memory in every view, against its definition in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import Layout, make_mesh
from specdec.memory.dense import DenseView
from specdec.memory.gated_delta import DeltaInputs, GatedDelta
from specdec.memory.kind import LayerCache
from specdec.memory.kv_cache import KVCache
from tests.kernels.test_gated_delta import advanced

MEMORY = GatedDelta(key_heads=2, value_heads=4, key_width=8, value_width=6, taps=4)

_rng = np.random.default_rng(0)
CONV, QKV = (_rng.standard_normal(shape, np.float32) for shape in [(56, 4), (99, 56)])
G, BETA = _rng.random((2, 99, 4), np.float32) * np.float32([-0.3, 1])[:, None, None]
QKV[-1] = G[-1] = BETA[-1] = np.nan
BAD = 98


def inputs_of(tokens):
    return DeltaInputs(*(jnp.asarray(x)[jnp.asarray(tokens)] for x in (QKV, G, BETA)), CONV)


def defined(text):
    state, line, outputs = np.zeros((4, 8, 6)), np.pad(QKV[text], ((3, 0), (0, 0))), []
    for position, token in enumerate(text):
        y = (line[position : position + 4] * CONV.T).sum(axis=0)
        q, k, v = np.split(y / (1 + np.exp(-y)), [16, 32])
        q, k = (
            x / np.sqrt((x**2).sum(1, keepdims=True) + 1e-6) for x in np.reshape([q, k], (2, 2, 8))
        )
        out, state = advanced(state, q / 8**0.5, k, v.reshape(4, 6), G[token], BETA[token])
        outputs.append(out)
    return np.array(outputs)


def assert_follows(out, text):
    """`out` is of the text's last rows."""
    np.testing.assert_allclose(out, defined(list(text))[-len(out) :], atol=2e-6)


def dirty_cache(layout):
    cache = KVCache.allocate([MEMORY], lambda _: 12, layout, jnp.float32)
    return jax.tree.map(lambda x: x + jnp.nan, cache)


def with_tables(cache, tables):
    return cache.replace(page_tables={MEMORY.retention: jnp.int32(tables)})


def test_packed_texts_do_not_mix_and_a_second_pass_goes_on():
    first, second = range(67), range(70, 80)
    positions = jnp.array([[*range(67), *range(7)]])

    @jax.jit
    def run():
        view = DenseView.over(74).replace(positions=positions)
        out, cache = view.recur(LayerCache(MEMORY), inputs_of([[*first, *second[:7]]]))
        return out[0], DenseView.over(3, start=7).recur(cache, inputs_of([second[7:]]))[0][0]

    out, more = run()
    assert_follows(out[:67], first)
    assert_follows(np.concatenate([out[67:], more]), second)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_pieces_then_a_tree_its_commit_and_a_chain(ranks):
    layout = Layout(page_size=4 // ranks, mesh=make_mesh(cp=2, tp=2) if ranks > 1 else None)
    # The second text resumes from the snapshot that the first leaves in this same pass.
    tables = [[-1, 7, 2, 9, 5], [-1, 7, 0, 3, 8]]
    texts = [list(range(11)), [*range(8), 20, 21]]
    pieces = [(0, 0, 6), (0, 6, 1), (0, 7, 4), (1, 8, 2), (1, 0, 0)]
    order = np.array([0, 1, 4, 5, 2, 3] if ranks > 1 else range(6))
    tree, ancestry = np.array([30, BAD, 32, 33, 34, 35]), np.eye(6, dtype=bool)
    for node, parent in enumerate([0, 0, 2, 3, 4], 1):
        ancestry[node] |= ancestry[parent]

    @jax.jit
    def run(cache):
        owners, starts, counts = np.int32(pieces).T
        view = with_tables(cache, np.array(tables)[owners]).view(starts, counts, order)
        rows = np.array([(texts[n][at : at + size] + 6 * [BAD])[:6] for n, at, size in pieces])
        prefilled, layer = view.recur(cache.layers[0], inputs_of(rows[:, order]))

        cache, lengths, live = with_tables(cache, tables), jnp.array([11, 10]), jnp.ones(2, bool)
        for first, end in (0, 3), (3, 6):
            view = cache.tree(lengths, live, np.stack(2 * [ancestry[:end, :end]]), end - first)
            nodes, layer = view.recur(layer, inputs_of(2 * [tree[first:end]]))
        kept = jnp.array([4, 1])
        cache = cache.commit((layer,), lengths, jnp.array(2 * [[0, 2, 3, 4, 5]]), kept)
        view = cache.chain(lengths + kept, jnp.array([3, 3]), 3)
        chains = view.recur(cache.layers[0], inputs_of(2 * [[40, 41, BAD]]))[0]
        return prefilled[:, order.argsort()], nodes, chains

    prefilled, nodes, chains = run(dirty_cache(layout))
    for out, (owner, start, count) in zip(prefilled, pieces[:-1], strict=False):
        assert_follows(out[:count], texts[owner][: start + count])
    for text, out, chain, kept in zip(texts, nodes, chains, [[30, 32, 33, 34], [30]], strict=True):
        assert_follows(out, [*text, 30, 32, 33, 34, 35])
        assert_follows(chain, [*text, *kept, 40, 41, BAD])
