"""A drafter, a loss and an optimiser of the user's own, from public names, on another's target."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import specdec
from specdec import testing, train

TARGET = testing.tiny_target("gpt2", layers=1, max_length=32, vocab_size=24)
RECIPE = train.Recipe(steps=40, batch_size=4, length=48, draft_tokens=2)
ROWS = np.random.default_rng(0).integers(0, 24, (40, 40))  # longer than the target's positions
EXAMPLES = [train.Example.of(row[:4], row[4:]) for row in ROWS]


class Bigram(specdec.Stepwise):
    def __init__(self):
        self.embed_tokens = nnx.Param(jnp.zeros((24, 32)))  # a name that the built-in ones freeze
        self.seen = nnx.Variable(jnp.ones(3, jnp.uint8))

    def advance(self, target, state, tokens, view, caches):
        return self.embed_tokens[...][tokens], caches

    def logits(self, target, state):
        return target.logits(state)


def distil(drafter, target, batch, drafts=2):
    columns = batch.anchors[..., None] + jnp.arange(drafts)
    labels = target.logits(train.at(train.run_target(target, batch).hidden, columns))
    logits = drafter.logits(target, drafter.embed_tokens[...][train.at(batch.tokens, columns)])
    losses = optax.softmax_cross_entropy(logits, jax.nn.softmax(4 * labels))
    counted = train.counted(batch, drafts)
    loss = (losses * counted).sum() / counted.sum()
    hits = (logits.argmax(-1) == labels.argmax(-1)) & counted
    return loss, train.Metrics(loss, hits.sum((0, 1)) / counted.sum((0, 1)))


class StoppedError(Exception):
    pass


def test_fit_trains_measures_and_resumes_it(tmp_path):
    options = {"loss": distil, "optimizer": optax.adam(0.1), "settings": {"rate": 0.1}}
    options |= {"drafter": Bigram(), "report_every": 20, "devices": jax.devices()[:1]}
    run = partial(train.fit, TARGET, EXAMPLES, RECIPE, **options)
    whole, (early, late) = run()
    assert late.loss < early.loss - 0.2
    assert late.acceptance_length > 1.15
    assert (whole.seen.dtype, whole.seen[...].tolist()) == (jnp.uint8, [1, 1, 1])

    def stop(drafter, report):
        if report.step == 40:
            raise StoppedError

    with pytest.raises(StoppedError):
        run(folder=tmp_path, on_report=stop, held_back=0)
    steps = []
    resumed, _ = run(folder=tmp_path, held_back=0, on_report=lambda _, r: steps.append(r.step))
    assert steps == [40]
    np.testing.assert_array_equal(resumed.embed_tokens[...], run(held_back=0)[0].embed_tokens[...])

    changes = {"loss": {"loss": partial(distil, drafts=1)}, "rate": {"settings": {"rate": 0.2}}}
    for name, change in changes.items():
        with pytest.raises(specdec.SpecdecError, match=rf"other settings \({name}\)"):
            run(folder=tmp_path, held_back=0, **change)


def fit_briefly(loss, optimizer, **options):
    recipe, alone = dataclasses.replace(RECIPE, steps=3), jax.devices()[:1]
    options |= {"drafter": Bigram(), "held_back": 0, "devices": alone, "report_every": 1}
    return train.fit(TARGET, EXAMPLES, recipe, loss=loss, optimizer=optimizer, **options)


def test_an_optimizer_may_ask_for_the_loss_and_a_loss_may_be_a_bare_number():
    drafter, _ = fit_briefly(lambda d, *_: ((d.embed_tokens[...] - 2) ** 2).sum(), optax.lbfgs())
    np.testing.assert_allclose(drafter.embed_tokens[...], 2, atol=1e-3)


def test_weights_that_are_not_finite_are_neither_reported_nor_saved(tmp_path):
    def steep(drafter, target, batch):
        return jnp.sqrt(drafter.embed_tokens[...]).sum()

    with pytest.raises(specdec.SpecdecError, match="weights are not finite at step 1"):
        fit_briefly(
            steep, optax.sgd(0.1), folder=tmp_path, on_report=lambda *_: pytest.fail("reported")
        )
    assert not list(tmp_path.iterdir())
