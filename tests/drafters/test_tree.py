"""Trees against a search that runs every path by itself."""

import jax
import numpy as np
import pytest

import specdec
from specdec import Layout, SpecdecError, Tree
from specdec.memory.dense import DenseView
from tests.helpers import engine_for, greedy_init, pair, prompts_of


@jax.jit
def logprobs_after(target, drafter, tokens, length, path, depth):
    """The drafter's next distribution after `depth` tokens of `path`, with no cache or tree."""
    size = tokens.shape[1]
    state = drafter.fuse(target.uncached(tokens, drafter.taps).features)
    following = jax.numpy.roll(tokens, -1, axis=1)
    for index in range(len(path) + 1):
        out, _ = drafter.advance(
            target, state, following, DenseView.over(size), drafter.empty_caches()
        )
        if index < len(path):
            state = state.at[0, length + index].set(out[0, length + index - 1])
            following = following.at[0, length + index].set(path[index])
    return jax.nn.log_softmax(drafter.logits(target, out[0, length + depth - 1]))


def best_paths(target, drafter, history, width, nodes, depth):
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
    return [path for _, path in sorted(found, reverse=True)[:nodes]]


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


def test_a_block_drafter_cannot_grow_a_tree():
    with pytest.raises(SpecdecError, match="needs a Stepwise drafter"):
        Tree(pair("dflash")[1])
