"""Trees against a search that runs every path by itself."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Layout, SpecdecError, Tree
from specdec.drafters.candidates import Candidates
from specdec.drafters.dflash2 import DFlash2
from specdec.drafters.dspark import DSpark
from specdec.memory.dense import DenseView
from specdec.round.propose import propose
from tests.helpers import engine_for, greedy_init, pair, prompts_of, slow_unless


@jax.jit
def logprobs_after(target, drafter, tokens, length, path, depth):
    """The drafter's next distribution after `depth` tokens of `path`, with no cache or tree."""
    size = tokens.shape[1]
    state = drafter.fuse(target.uncached(tokens, drafter.taps).features)
    following = jnp.roll(tokens, -1, axis=1)
    for index in range(len(path) + 1):
        out, _ = drafter.advance(
            target, state, following, DenseView.over(size), drafter.empty_caches()
        )
        if index < len(path):
            state = state.at[0, length + index].set(out[0, length + index - 1])
            following = following.at[0, length + index].set(path[index])
    return jax.nn.log_softmax(drafter.logits(target, out[0, length + depth - 1]))


def path_scores(target, drafter, history, width, depth):
    """The log-probability of each path that a tree weighs, level after level."""
    tokens = np.pad(history, (0, 32 - len(history)))[None]
    ids = (
        np.arange(target.config.vocab_size) if drafter.vocab is None else np.asarray(drafter.vocab)
    )
    frontier, found = [(0.0, ())], []
    for level in range(depth):
        children = []
        for score, path in frontier:
            padded = np.array([*path, 0, 0][: depth - 1])
            scores = np.asarray(
                logprobs_after(target, drafter, tokens, len(history) - 1, padded, level)
            )
            children += [
                (score + scores[c], (*path, int(ids[c]))) for c in np.argsort(-scores)[:width]
            ]
        found += children
        frontier = sorted(children, reverse=True)[:width]
    return {path: score for score, path in found}


def best_paths(target, drafter, history, width, nodes, depth):
    scores = path_scores(target, drafter, history, width, depth)
    return sorted(scores, key=scores.get, reverse=True)[:nodes]


@pytest.mark.parametrize("name", ["eagle3", pytest.param("mtp", marks=pytest.mark.slow)])
def test_each_round_verifies_the_likeliest_paths_and_keeps_the_longest_right_one(name):
    target, tree = pair(f"tree-{name}", vocab_size=5)
    prompts = prompts_of(1, 7, vocab=5, seed=1)
    results = engine_for(target, tree).generate(prompts, max_new_tokens=20)
    for prompt, result in zip(prompts, results, strict=True):
        for one in result.trace[:-1]:
            history, rest = (
                prompt + result.token_ids[: one.emitted],
                result.token_ids[one.emitted :],
            )
            paths = best_paths(target, tree.inner, history, width=2, nodes=6, depth=3)
            assert sorted(one.drafted) == sorted(path[-1] for path in paths)
            right = [len(path) for path in paths if list(path) == rest[: len(path)]]
            assert one.accepted == max(right, default=0)
    assert max(one.accepted for result in results for one in result.trace) >= 2


def test_a_tree_leaves_nothing_staged_in_its_state():
    target, tree = pair("tree")
    state = greedy_init(target, tree, prompts_of(3), draft_tokens=2, layout=Layout(page_size=8))
    after, _ = jax.eval_shape(specdec.step, target, tree, state)
    assert jax.tree.structure(after) == jax.tree.structure(state)


class Bigram(specdec.Stepwise):
    def advance(self, target, state, tokens, view, caches):
        return target.embed_tokens(tokens), caches

    def logits(self, target, state):
        return target.logits(state)


def test_a_tree_grows_from_ones_own_stepwise_drafter():
    target, (prompt,) = pair("eagle", layers=1)[0], prompts_of(5)
    drafter = Tree(Bigram(), width=2, nodes=6)
    state = greedy_init(target, drafter, [prompt], draft_tokens=2, layout=Layout(page_size=64))
    drafted = jax.jit(specdec.step)(target, drafter, state)[1].drafted[0].tolist()

    ranked = np.argsort(-target.logits(target.embed_tokens(np.arange(67))))
    children = ranked[state.requests.tokens[0, 5], :2]
    assert drafted == [*children, *ranked[children, :2].ravel()]


@partial(jax.jit, static_argnums=3)
def next_by_previous(target, drafter, tokens, depth):
    """A block's log-probabilities, `[slot, token before, token]`, from its chains' arithmetic."""
    history, every = tokens[:, :-1], jnp.arange(target.config.vocab_size)
    features = target.uncached(history, drafter.taps).features
    caches = drafter.remember(features, DenseView.over(history.size), drafter.empty_caches())

    def view(causal):
        return DenseView.over(drafter.config.block_size, start=history.size, causal=causal)

    slots = drafter.denoise(target, tokens[:, -1:], view, caches)[0][0, 0, :depth, None]
    logits = drafter.logits(target, slots) + 0 * every[:, None]
    if isinstance(drafter, DSpark):
        logits += drafter.markov_head(every)
    if isinstance(drafter, DFlash2):
        scores, _ = drafter.candidate_selector(slots, every, Candidates(logits, every))
        least = jnp.sort(logits)[..., -drafter.config.selector_top_k, None]
        logits = jnp.where(logits >= least, scores, -jnp.inf)
    return jax.nn.log_softmax(logits)


@pytest.mark.parametrize("method", slow_unless(["dflash2"], ["dflash", "dflash2", "dspark"]))
def test_a_tree_over_a_block_holds_the_likeliest_of_all_prefixes(method):
    target, drafter = pair(f"llama/{method}", vocab_size=6, layers=1)
    tree, (prompt,), nodes = Tree(drafter, width=9, nodes=9), prompts_of(7, vocab=6), 9
    state = greedy_init(target, tree, [prompt], draft_tokens=3, layout=Layout(page_size=64))
    tokens = state.requests.tokens[:, :8]

    draft, paths = jax.device_get(jax.jit(propose)(target, tree, state)[0]), {-1: ()}
    for node, (token, parent) in enumerate(zip(draft.tokens[0], draft.parents[0], strict=True)):
        paths[node] = (*paths[parent], token)

    table, anchor = np.asarray(next_by_previous(target, drafter, tokens, 3)), int(tokens[0, -1])
    every = [path for depth in (1, 2, 3) for path in itertools.product(range(6), repeat=depth)]
    every.sort(key=lambda path: -table[range(len(path)), (anchor, *path[:-1]), path].sum())
    assert sorted(paths.values()) == sorted([(), *every[:nodes]])
    assert max(map(len, paths.values())) > 1


def test_a_drafter_without_scores_cannot_grow_a_tree():
    with pytest.raises(SpecdecError, match="needs a Stepwise drafter"):
        Tree(specdec.NGram())
