"""Online training, on a Markov chain whose drafter has only a table to learn."""

import math

import jax
import numpy as np
import optax
import pytest

from specdec import Engine, ModelDrafter, NGram, SamplingParams, SpecdecError, Tree
from specdec.testing.policies import Markov
from specdec.train import Online, Recipe

VOCAB = 12
PROMPTS = [[a, b] for a in range(VOCAB) for b in range(6)]
RECIPE = Recipe(batch_size=4, length=32)
ADAM = optax.adam(0.3)


def chain(seed):
    return Markov(np.random.default_rng(seed).normal(0, 2, (VOCAB, VOCAB)))


def distil(drafter, target, batch):
    labels = jax.nn.softmax(target.embed_tokens(batch.tokens))
    return optax.softmax_cross_entropy(drafter.model.embed_tokens(batch.tokens), labels).mean()


def learning(drafter=None, optimizer=ADAM, **options):
    drafter = drafter or ModelDrafter(chain(1))
    engine = Engine(chain(0), drafter, draft_tokens=3, max_length=32, greedy_only=True)
    options |= {"held_back": 8, "params": SamplingParams(max_new_tokens=9)}
    return Online(engine, RECIPE, loss=distil, optimizer=optimizer, **options)


def serve(online):
    """Checks the output against the engine's present target, and gives the acceptance length."""
    results = online.engine.generate(PROMPTS, max_new_tokens=9, progress=False)
    following = np.asarray(online.engine.target.table[...]).argmax(axis=1)
    for result in results:
        before = [result.prompt_token_ids[-1], *result.token_ids[:-1]]
        assert result.token_ids == following[before].tolist()
    online.add(results)
    return np.mean([result.acceptance_length for result in results])


def test_it_learns_its_target_and_then_another(compilations):
    online = learning()
    assert serve(online) < 2
    assert online.update(60).swapped
    assert serve(online) == 4

    compilations.clear()
    online.engine.update_weights(target=chain(2))
    assert serve(online) < 2
    assert online.update(60).swapped
    assert serve(online) == 4
    assert not online.update(5).swapped  # which could only draw level
    assert not compilations


@pytest.mark.parametrize("rate", [-30.0, math.inf], ids=["worse", "not finite"])
def test_a_diverged_copy_is_never_swapped_in_and_starts_again(rate):
    online = learning(ModelDrafter(chain(0)), optax.sgd(rate))
    before = serve(online)
    online._state = online._state.replace(drafter=ModelDrafter(chain(1)))
    updates = [online.update(3) for _ in range(1 if rate > 0 else 3)]
    assert not any(update.swapped for update in updates)
    assert math.isnan(updates[0].trained) == (rate > 0)
    assert serve(online) == before == 4
    np.testing.assert_array_equal(online._state.drafter.model.table[...], chain(0).table[...])


def test_the_buffer_is_bounded_and_holds_no_prompt_that_is_measured():
    online = learning(buffer_tokens=200)
    for _ in range(3):
        serve(online)
    assert 200 - 11 < online.tokens == sum(len(x.tokens) for x in online._examples) <= 200
    everything = learning()
    serve(everything)
    trained = {tuple(x.tokens[:2].tolist()) for x in everything._examples}
    assert online._prompts
    assert trained.isdisjoint(map(tuple, online._prompts))


@pytest.mark.slow
def test_a_tree_keeps_its_shape_while_its_drafter_learns():
    online = learning(Tree(ModelDrafter(chain(1)), width=2, nodes=5))
    before = serve(online)
    assert online.update(60).swapped
    assert online.engine.drafter.nodes == 5
    assert serve(online) > before + 1


def test_a_drafter_that_cannot_learn_is_refused():
    with pytest.raises(SpecdecError, match="NGram has no training loss"):
        Online(Engine(chain(0), NGram()))
