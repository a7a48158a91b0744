"""Training runs the passes that inference runs, and sees no more than inference does."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import specdec
from specdec import Target
from specdec.drafters.candidates import Candidates
from specdec.drafters.dflash import DFlash
from specdec.drafters.dflash2 import DFlash2
from specdec.drafters.dspark import DSpark
from specdec.drafters.mtp import without_index_share
from specdec.drafters.peagle import PEagle
from specdec.testing.tiny import tiny_drafter, tiny_target
from specdec.train import (
    Example,
    dflash2_loss,
    dflash_loss,
    dspark_loss,
    objectives,
    recurrent_loss,
)
from specdec.train.batches import pack
from specdec.train.forward import at, block_states, parallel_states, run_target, unrolled_states
from specdec.train.objectives import Teacher
from tests.helpers import greedy_init

RNG = np.random.default_rng(0)
slow = partial(pytest.param, marks=pytest.mark.slow)


def ids(count):
    return RNG.integers(2, 67, count).tolist()


def one_row(examples, anchors, length=64):
    return pack([examples], length, 1, RNG)._replace(anchors=np.array([anchors], np.int32))


@partial(jax.jit, static_argnames="drafts")
def training_logits(drafter, target, batch, drafts, features=None):
    features = features or run_target(target, batch, drafter.taps).features
    if isinstance(drafter, DFlash):
        states = block_states(drafter, target, batch, features)
    elif isinstance(drafter, PEagle):
        states = parallel_states(drafter, target, batch, features, drafts)
    else:
        states = unrolled_states(drafter, target, batch, features, drafts)
    logits = drafter.logits(target, states)
    previous = at(batch.tokens, batch.anchors[..., None] + jnp.arange(drafts))
    if isinstance(drafter, DSpark):
        logits += drafter.markov_head(previous)
    if isinstance(drafter, DFlash2):
        scores, ids = drafter.candidate_selector(states, previous, drafter.nominated(logits))
        logits = jnp.put_along_axis(logits - jnp.inf, ids, scores, axis=-1, inplace=False)
    return logits[0]


def first_round(target, drafter, prompts):
    state = greedy_init(target, drafter, prompts)
    anchors = [int(state.requests.tokens[i, len(prompt)]) for i, prompt in enumerate(prompts)]
    return anchors, jax.jit(specdec.step)(target, drafter, state)[1]


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("eagle3", "llama"),
        slow("mtp", "deepseek_v32"),
        slow("eagle", "deepseek_v3"),
        slow("dspark", "gpt2"),
        slow("dflash2", "llama"),
        slow("peagle", "llama"),
    ],
)
def test_training_logits_equal_inference_logits(method, family):
    target = tiny_target(family)
    drafter, prompts = without_index_share(tiny_drafter(method, target)), [ids(13), ids(19)]
    anchors, info = first_round(target, drafter, prompts)
    answers = [[a, *drafts] for a, drafts in zip(anchors, info.drafted.tolist(), strict=True)]
    examples = list(map(Example.of, prompts, answers))
    batch = one_row(examples, [13, len(examples[0].tokens) + 19])
    logits = training_logits(drafter, target, batch, info.drafted.shape[1])
    np.testing.assert_allclose(logits, info.draft_logits, atol=2e-4)


def test_a_block_sees_neither_the_future_nor_its_neighbours():
    target = tiny_target()
    drafter, neighbour, prompt = tiny_drafter("dflash", target, block_size=8), ids(7), ids(10)
    (anchor,), info = first_round(target, drafter, [prompt])
    documents = [Example.of((), neighbour), Example.of(prompt, [anchor, *ids(12)])]
    batch = one_row([*documents, documents[0]], [7 + 10, 7 + 12])
    features = jax.jit(run_target, static_argnums=2)(target, batch, drafter.taps).features
    logits = training_logits(drafter, target, batch, 7, features)
    np.testing.assert_allclose(logits[0], info.draft_logits[0], atol=2e-4)

    columns = np.arange(64)
    hidden = ((columns < 7) | (columns >= 17))[:, None]
    others = np.where((columns < 7) | (columns > 17), (batch.tokens + 1) % 67, batch.tokens)
    noisy = tuple(np.where(hidden, RNG.standard_normal(x.shape, "f4"), x) for x in features)
    changed = training_logits(drafter, target, batch._replace(tokens=others), 7, noisy)
    np.testing.assert_array_equal(changed[0], logits[0])
    assert np.abs(changed[1] - logits[1]).max() > 0.1  # the later block does see column 17


class Capped(Target):
    """Its logits are not its head's product."""

    def __init__(self, inner):
        super().__init__(inner.config, inner.cache_spec)
        self.inner = inner

    embed_tokens = property(lambda self: self.inner.embed_tokens)
    forward = property(lambda self: self.inner.forward)
    head = property(lambda self: self.inner.head)

    def logits(self, hidden):
        return jnp.tanh(self.inner.logits(hidden))


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@pytest.mark.parametrize("kind", [lambda target: target, Capped], ids=["plain", "capped"])
def test_the_labels_are_the_targets_own_odds(kind, method):
    target, hidden = kind(tiny_target()), RNG.standard_normal((1, 3, 32), "f4")
    drafter = tiny_drafter(method, target)
    ids = np.tile(np.arange(67) if drafter.vocab is None else drafter.vocab, (1, 3, 1))
    if drafter.vocab is not None:
        ids[..., -1] = [1, 5, 66]  # as a lookup head leaves them

    @jax.jit
    def odds(target, drafter):
        teacher = Teacher(target, drafter, 0.5, "lk-log")
        found = teacher.log_odds(teacher.labels(hidden), Candidates(0.0 * ids, ids))
        return found, jax.nn.log_softmax(2 * target.logits(hidden))

    found, whole = odds(target, drafter)
    np.testing.assert_allclose(found, np.take_along_axis(np.asarray(whole), ids, -1), atol=1e-5)


def test_each_objective_is_its_formula_over_the_counted_drafts(monkeypatch):
    monkeypatch.setattr(objectives, "LOGITS_AT_ONCE", 2 * 3 * 67)  # two chunks
    target, tokens = tiny_target(), ids(12)
    drafter = tiny_drafter("eagle3", target)
    batch = one_row([Example.of(tokens[:5], tokens[5:]), Example.of((), ids(9))], [0, 5, 8, 10])
    formulas = {
        "ce": lambda entropy, overlap: entropy,
        "lk-log": lambda entropy, overlap: -np.log(overlap),
        "lk-hybrid": lambda entropy, a: np.exp(-3 * a) * entropy + (1 - np.exp(-3 * a)) * (1 - a),
    }
    loss = partial(recurrent_loss, steps=3, temperature=0.5)
    found = jax.jit(lambda *given: {x: loss(*given, objective=x)[0] for x in formulas})(
        drafter, target, batch
    )

    log_q = np.asarray(jax.nn.log_softmax(training_logits(drafter, target, batch, 3)))
    teacher = jax.jit(lambda t: t.logits(t.uncached(jnp.array([tokens])).hidden[0]))(target)
    kept = np.asarray(jax.nn.softmax(2 * teacher)[:, drafter.vocab])
    for objective, formula in formulas.items():
        # Only cross-entropy forgives the drafter the tokens that it lacks.
        p = kept / kept.sum(axis=1, keepdims=True) if objective == "ce" else kept
        total = weight = 0
        for index, anchor, drafts in [(1, 5, 3), (2, 8, 3), (3, 10, 1)]:
            labels, guesses = p[anchor : anchor + drafts], log_q[index, :drafts]
            overlap = np.minimum(labels, np.exp(guesses)).sum(axis=1)
            survival = np.cumprod(0.5 + 0.5 * overlap)
            for j in range(drafts):
                total += survival[j:].sum() * formula(-labels[j] @ guesses[j], overlap[j])
                weight += survival[j:].sum()
        assert float(found[objective]) == pytest.approx(total / weight, rel=1e-4), objective


@pytest.mark.slow
def test_dflash2s_loss_adds_its_selectors_to_that_of_the_logits():
    target, tokens = tiny_target(), ids(9)
    drafter, batch = tiny_drafter("dflash2", target), one_row([Example.of((), tokens)], [7])
    drafter.config = dataclasses.replace(drafter.config, logit_scale=0.7, logit_cap=2.0)

    @jax.jit
    def parts(drafter, target):
        out = run_target(target, batch, drafter.taps)
        state = block_states(drafter, target, batch, out.features)[0, 0, 0]
        odds = target.logits(out.hidden[0, 7]), drafter.logits(target, state)
        return dflash2_loss(drafter, target, batch, objective="lk-log")[0], *map(
            jax.nn.softmax, odds
        )

    loss, p, q = jax.device_get(parts(drafter, target))
    selected = jax.nn.softmax(training_logits(drafter, target, batch, 5)[0, 0])
    wanted = -p @ np.log(q) - np.log(np.minimum(p, selected).sum())
    assert loss == pytest.approx(wanted, rel=1e-4)


LOSSES = {"eagle3": partial(recurrent_loss, steps=2), "dspark": dspark_loss}
LOSSES["dflash2"] = partial(dflash2_loss, objective="lk-log")


@pytest.mark.parametrize("method", [slow("eagle3"), "dspark", slow("dflash2")])
def test_a_row_with_nothing_supervised_gives_zero_and_no_nan(method):
    target = tiny_target()
    batch = pack([[Example.of(ids(9), ())], []], 16, 4, RNG)
    gradient = jax.jit(jax.value_and_grad(LOSSES[method], has_aux=True, allow_int=True))
    (loss, metrics), gradients = gradient(tiny_drafter(method, target), target, batch)
    assert loss == 0
    assert not np.any(metrics.accuracy)
    assert not any(np.any(x) for x in jax.tree.leaves(gradients) if x.dtype == np.float32)


def test_the_loss_never_holds_all_positions_times_the_vocabulary(monkeypatch):
    vocab, anchors = 20_000, 128
    monkeypatch.setattr(objectives, "LOGITS_AT_ONCE", 4 * 5 * vocab)
    target = tiny_target(vocab_size=vocab, layers=1)
    drafter = tiny_drafter("dflash", target)
    config = dataclasses.replace(drafter.config, layers=drafter.config.layers[:1], causal=(False,))
    drafter = jax.eval_shape(lambda: DFlash(config, rngs=nnx.Rngs(0)))
    batch = pack([[Example.of((), ids(128))]], 128, anchors, RNG)
    step = jax.jit(jax.grad(dflash_loss, has_aux=True)).lower(drafter, target, batch).compile()
    all_logits = anchors * 5 * vocab * 4
    assert step.memory_analysis().temp_size_in_bytes < all_logits / 3
