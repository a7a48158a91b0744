"""Which positions the indexer chooses: against transformers, over ranks, and under a tree."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import specdec
from specdec import Draft, Layout, SamplingParams, Tree, make_mesh
from specdec.drafters.wrapper import Wrapper
from specdec.memory.dense import DenseView
from specdec.memory.tokens import Tokens
from tests.helpers import ATOL, engine_for, greedy, greedy_init, paged, prompts_of
from tests.parity import loaded
from tests.parity.recordings import Recording
from tests.sparse.reference import SHARING, TARGET

FAMILIES = ["deepseek_v32", "glm_moe_dsa"]


@jax.jit
def choices(model, tokens, view, caches):
    """What each layer with an indexer chooses, and the caches afterwards."""
    out, written = model(tokens, view, caches, taps=range(len(model.layers)))
    chosen = {
        f"chosen_{index}": layer.narrow(out.features[index], view, caches[index])[0].selection[0]
        for index, layer in enumerate(model.layers)
        if layer.has_indexer
    }
    return chosen, written


def recorded(name):
    arrays = Recording.load(name).arrays
    expected = {key: rows for key, rows in arrays.items() if key.startswith("chosen")}
    assert all(rows.shape == (40, 6) for rows in expected.values())
    return arrays["inputs"], expected


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_chooses_the_same_positions_in_every_verify_row(name):
    model, (inputs, expected), width = loaded.target(name), recorded(name), 6
    cache = paged(model.memories, [[7, 2, 9, 0, 4]], Layout(page_size=8))
    view_at = jax.jit(lambda start, count: cache.view(start[None], count[None], jnp.arange(width)))
    start, caches, inputs = 0, cache.layers, np.pad(inputs, (0, width))
    # All six rows are verified each time, and only some kept.
    for kept in [6, 6, 1, 3, 6, 2, 1, 6, 5, 4]:
        real = min(width, 40 - start)
        chosen, caches = choices(
            model, inputs[None, start:][:, :width], view_at(start, real), caches
        )
        assert chosen.keys() == expected.keys()
        for key, rows in chosen.items():
            np.testing.assert_array_equal(np.sort(rows)[:real], expected[key][start : start + real])
        start += kept
    assert start == 40


@pytest.mark.parametrize("name", FAMILIES)
def test_the_other_familys_rotary_layout_would_choose_otherwise(name):
    model, (inputs, expected) = loaded.target(name), recorded(name)

    @jax.jit
    def first_choice(layer):
        x, cache = model.embed_tokens(inputs[None]), model.empty_caches()[0]
        return layer.narrow(x, DenseView.over(40), cache)[0].selection[0]

    layer = nnx.clone(model.layers[0])
    np.testing.assert_array_equal(np.sort(first_choice(layer)), expected["chosen_0"])
    config = layer.self_attn.indexer.config
    rope = dataclasses.replace(config.rope, interleaved=not config.rope.interleaved)
    layer.self_attn.indexer.config = dataclasses.replace(config, rope=rope)
    assert (np.sort(first_choice(layer)) != expected["chosen_0"]).any(axis=1).sum() > 20


def scored_cache(layout):
    """A cache for 32 tokens, in which an index key is its own score."""
    spec = [Tokens.of({"index_keys": (1, 1), "latents": (1, 6)})]
    table = jnp.arange(32 // layout.page_tokens)[None, ::-1]
    return paged(spec, table, layout, table.size)


def entries(scores, latents):
    return {"index_keys": scores[None, :, None, None], "latents": latents[None, :, None]}


def choose_and_attend(view, pool, q, k):
    ones = jnp.ones((1, q.shape[1], 1, 1))
    chosen = view.select(ones, ones[..., 0], pool, k)
    return chosen[0], view.sparse_mla(q, pool, chosen, 0.5, 4)[0]


def attention(q, latents):
    weights = np.exp(0.5 * q @ latents.T)
    return weights / weights.sum(axis=1, keepdims=True) @ latents[:, :4]


@jax.jit
def causal_pass(cache, scores, latents, q):
    view = cache.view(jnp.array([0]), jnp.array([32]), jnp.arange(32))
    return choose_and_attend(view, view.write(cache.layers[0], entries(scores, latents)), q, k=4)


@pytest.mark.parametrize(("ranks", "interleave"), [(1, 1), (2, 1), (4, 1), (4, 2)])
@pytest.mark.parametrize(
    "scores",
    [
        pytest.param(1 + np.arange(32) + 100 * (np.arange(32) % 8 == 0), id="winners-on-rank-0"),
        pytest.param(np.ones(32), id="all-tied"),
        pytest.param(np.arange(32) // 7, id="ties-across-ranks"),
    ],
)
def test_ranks_agree_on_the_exact_global_top_k(ranks, interleave, scores):
    rng = np.random.default_rng(0)
    latents, q = rng.standard_normal((32, 6), "f4"), rng.standard_normal((1, 32, 2, 6), "f4")
    layout = Layout(page_size=4, mesh=make_mesh(cp=ranks), interleave=interleave)

    chosen, out = causal_pass(scored_cache(layout), scores.astype("f4"), latents, q)

    for on_one_rank in chosen.addressable_shards:
        np.testing.assert_array_equal(on_one_rank.data, chosen)
    for row, (found, attended) in enumerate(zip(*jax.device_get((chosen, out)), strict=True)):
        best = np.sort(np.argsort(-scores[: row + 1], kind="stable")[:4])
        assert found.tolist() == [*best, *[-1] * (4 - len(best))]
        np.testing.assert_allclose(attended, attention(q[0, row], latents[best]), atol=1e-5)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_node_never_chooses_another_branch_however_high_it_scores(ranks):
    # Seven cached tokens, the anchor, and two branches of two nodes.
    scores = np.array([5, 1, 1, 7, 1, 1, 6, 2, 900, 800, 5, 8], "f4")
    paths = [[7], [7, 8], [7, 8, 9], [7, 10], [7, 10, 11]]
    expected = [[0, 3, 6], [3, 6, 8], [3, 8, 9], [0, 3, 6], [3, 6, 11]]
    rng = np.random.default_rng(0)
    latents, q = rng.standard_normal((12, 6), "f4"), rng.standard_normal((1, 5, 2, 6), "f4")

    @jax.jit
    def tree_pass(cache):
        length = jnp.array([7])
        prompt = cache.view(length - 7, length, jnp.arange(7))
        pool = prompt.write(cache.layers[0], entries(scores[:7], latents[:7]))
        ancestry = np.array([[np.isin(np.arange(7, 12), path) for path in paths]])
        view = cache.tree(length, jnp.array([True]), ancestry, rows=5)
        return choose_and_attend(view, view.write(pool, entries(scores[7:], latents[7:])), q, k=3)

    layout = Layout(page_size=4, mesh=make_mesh(cp=ranks))
    chosen, out = jax.device_get(tree_pass(scored_cache(layout)))
    positions = np.array([*range(10), 8, 9])
    np.testing.assert_array_equal(chosen, positions[expected])
    wanted = [attention(q[0, row], latents[keys]) for row, keys in enumerate(expected)]
    np.testing.assert_allclose(out, wanted, atol=1e-5)


class SecondBranch(Wrapper):
    """Drafts two branches of three tokens, of which the second is `right`."""

    def __init__(self, inner, right):
        super().__init__(inner)
        self.right = tuple(right)

    def propose(self, target, caches, carry, context):
        tokens = jnp.array([[*((token + 1) % 67 for token in self.right), *self.right]])
        return Draft(tokens, tokens >= 0, parents=jnp.array([[-1, 0, 1, -1, 3, 4]])), caches


@pytest.mark.slow
def test_accepting_a_second_branch_across_a_page_edge_leaves_what_a_prefill_would():
    (prompt,) = prompts_of(14)
    answer = greedy(TARGET, prompt, 5)
    drafter = SecondBranch(SHARING, answer[1:4])
    init = functools.partial(greedy_init, draft_tokens=3, layout=Layout(page_size=8))

    state = init(TARGET, drafter, [prompt], SamplingParams(max_new_tokens=12))
    state, info = jax.jit(specdec.step)(TARGET, drafter, state)
    fresh = init(TARGET, drafter, [prompt + answer[:4]], SamplingParams(max_new_tokens=8))

    assert info.tokens[0].tolist() == answer[1:]
    assert [set(layer.stored) for layer in state.cache.layers] == [
        {"latents", "index_keys"},
        {"latents"},
    ]
    found, expected = (
        (x.cache.layers, x.draft_cache.layers, x.requests.carry) for x in (state, fresh)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=ATOL), found, expected)


def test_a_tree_turns_index_share_off_and_leaves_the_chain_drafter_alone():
    assert Tree(SHARING).init_carry(TARGET, 1).shape == (1, 32)
    assert SHARING.init_carry(TARGET, 1).seed.tolist() == [[-1] * 6]


@pytest.mark.slow
def test_a_sparse_mtp_layer_drafts_trees_losslessly():
    prompts = prompts_of(15, 2)
    engine = engine_for(TARGET, Tree(SHARING, width=6, nodes=40))
    results = engine.generate(prompts, max_new_tokens=30)
    assert [result.token_ids for result in results] == [greedy(TARGET, p, 30) for p in prompts]
    assert any(one.accepted for result in results for one in result.trace)
