"""Training raises acceptance, resumes exactly, and does not depend on the device count."""

import shutil
from functools import partial
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from specdec import Engine, NGram, SpecdecError
from specdec.engine.metrics import acceptance_length
from specdec.testing.tiny import tiny_drafter, tiny_target
from specdec.train import (
    Answers,
    Example,
    Recipe,
    TrainState,
    batches,
    fit,
    new_drafter,
    recurrent_loss,
    train_step,
)
from specdec.train.folder import RunFolder
from specdec.train.loop import settled
from specdec.train.step import cast

BRIEF = Recipe(steps=6, batch_size=3, length=32, draft_tokens=2, draft_vocab=40)


def fit_alone(*args, **options):
    return fit(*args, held_back=0, devices=jax.devices()[:1], **options)


def random_examples():
    rows = np.random.default_rng(0).integers(0, 67, (20, 24))
    return [Example.of(row[:4], row[4 : 8 + index % 16]) for index, row in enumerate(rows)]


def leaves(drafter):
    return [np.asarray(x) for x in jax.tree.leaves(drafter)]


@pytest.fixture(scope="module")
def lessons(tmp_path_factory):
    target = tiny_target("gpt2", vocab_size=24)
    prompts = np.random.default_rng(0).integers(0, 24, (544, 6)).tolist()
    folder = tmp_path_factory.mktemp("answers")
    answers = Answers(target, None, folder, length=32, max_new_tokens=26, batch_size=128)
    return target, answers.to(prompts[32:]), prompts[:32]


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_training_raises_acceptance_length(lessons, method):
    """Step by step and in blocks. MTP has the loss of one, and DFlash the passes of the other."""
    target, examples, unseen = lessons
    recipe = Recipe(
        method=method, steps=400, batch_size=16, length=32, draft_tokens=3, learning_rate=1e-2
    )
    options = {"draft_tokens": 3, "batch_size": 32, "max_length": 32, "greedy_only": True}
    engine = Engine(target, new_drafter(target, examples, recipe), **options)

    def measure():
        return acceptance_length(one for result in engine.generate(unseen) for one in result.trace)

    untrained = measure()
    engine.update_weights(drafter=fit_alone(target, examples, recipe)[0])
    assert untrained < 1.3
    assert measure() > untrained + 0.7


def test_a_new_dflash2_convolves_nothing():
    drafter = new_drafter(tiny_target(), [], Recipe(method="dflash2", layers=1, draft_tokens=2))
    x = np.random.default_rng(0).standard_normal((1, 6, 32), "f4")

    @jax.jit
    def both_sides(convolutions):
        mixed, finish = convolutions(x)
        return mixed, finish(2 * x)

    np.testing.assert_array_equal(both_sides(drafter.layers[0].mlp_conv), (x, 2 * x))


class KilledError(Exception):
    pass


def test_a_stopped_run_resumes_exactly(tmp_path):
    run = partial(fit_alone, tiny_target(layers=1), random_examples(), report_every=2)
    whole, reports = run(BRIEF)

    def die(drafter, report):
        if report.step == 4:
            raise KilledError

    with pytest.raises(KilledError):
        run(BRIEF, folder=tmp_path, on_report=die)
    # What a kill in the middle of saving step 4 leaves behind.
    (tmp_path / "4.orbax-checkpoint-tmp").mkdir()
    (tmp_path / "4.orbax-checkpoint-tmp" / "leaves").mkdir()
    redone = []
    resumed, all_reports = run(BRIEF, folder=tmp_path, on_report=lambda _, r: redone.append(r.step))
    assert (redone, [path.name for path in tmp_path.iterdir()]) == ([4, 6], ["6"])
    assert all_reports == reports
    np.testing.assert_equal(leaves(resumed), leaves(whole))

    with pytest.raises(SpecdecError, match=r"other settings \(steps\)"):
        run(Recipe(**vars(BRIEF) | {"steps": 7}), folder=tmp_path)


def test_a_stored_run_of_format_version_1_still_resumes(tmp_path):
    """The folder holds the answers, and the state after step 4. Never write it again."""
    shutil.copytree(Path(__file__).with_name("run-v1"), tmp_path, dirs_exist_ok=True)
    target, stored = tiny_target(layers=1), set(tmp_path.glob("answers/*.npz"))
    answers = Answers(target, None, tmp_path / "answers", length=32, max_new_tokens=12)
    run = partial(fit_alone, target, answers.to([[a, 7] for a in range(20)]), BRIEF, report_every=2)
    assert set(tmp_path.glob("answers/*.npz")) == stored

    redone = []
    resumed, _ = run(folder=tmp_path / "state", on_report=lambda _, r: redone.append(r.step))
    assert redone == [6]
    chex.assert_trees_all_close(leaves(resumed), leaves(run()[0]), atol=1e-4)
    other = Recipe(**vars(BRIEF) | {"objective": "lk-log"})
    with pytest.raises(SpecdecError, match=r"other settings \(objective\)"):
        fit_alone(*run.args[:2], other, folder=tmp_path / "state")


def test_a_run_that_began_with_no_lookup_head_gains_none():
    drafter = tiny_drafter("eagle3", tiny_target()).with_lookup(4)
    stored = RunFolder(Path(__file__).with_name("run-v1") / "state")
    assert settled(Recipe(), drafter, None).lookup == 4
    assert settled(Recipe(lookup=0), drafter, None).lookup == 0
    assert settled(Recipe(), drafter, stored).lookup == 0
    with pytest.raises(SpecdecError, match="only EAGLE-3 can have a lookup head, not PEagle"):
        settled(Recipe(lookup=4), tiny_drafter("peagle", tiny_target()), None)


@pytest.mark.slow
def test_four_devices_give_the_result_of_one():
    run = partial(fit, tiny_target(layers=1), random_examples(), BRIEF, held_back=0)
    (one, (alone,)), (four, (shared,)) = (run(devices=jax.devices()[:n]) for n in (1, 4))
    assert shared.loss == pytest.approx(alone.loss, rel=1e-5)
    chex.assert_trees_all_close(leaves(four), leaves(one), atol=1e-4)


@pytest.mark.slow
def test_a_step_takes_any_optimizer_and_keeps_float32_weights():
    target = tiny_target("deepseek_v32", dtype=jnp.bfloat16)
    optimizer, loss = optax.adamw(3e-3), partial(recurrent_loss, steps=2)
    first = state = TrainState.create(tiny_drafter("mtp", target), optimizer)
    batch, history = next(batches(random_examples(), batch_size=2, length=32, anchors=8)), []
    for _ in range(20):
        state, metrics = train_step(state, target, batch, loss=loss, optimizer=optimizer)
        history.append(float(metrics.loss))
    assert history[-1] < history[0] - 0.2
    assert {x.dtype for x in leaves(state.drafter)} == {np.dtype("float32")}
    indexers = [leaves(s.drafter.layer.self_attn.indexer) for s in (first, state)]
    np.testing.assert_equal(*indexers)
    layer = jax.eval_shape(partial(cast, dtype=jnp.bfloat16), state.drafter).layer
    assert {x.dtype.name for x in jax.tree.leaves(layer.mlp.gate)} == {"float32"}
    assert {x.dtype.name for x in jax.tree.leaves(layer.self_attn)} == {"bfloat16"}


def test_data_with_nothing_to_learn_is_refused():
    for examples in ([], [Example.of([1, 2, 3], ())], [Example.of([1] * 32, [2, 3, 4])]):
        with pytest.raises(SpecdecError, match="nothing to learn"):
            fit(tiny_target(), examples, BRIEF)


def test_ids_outside_the_vocabulary_are_refused():
    with pytest.raises(SpecdecError, match="outside the vocabulary of 67"):
        fit(tiny_target(), [Example.of([1], [2, 3, 67])], BRIEF)


@pytest.mark.parametrize(
    ("field", "value"),
    [("steps", 1e3), ("steps", None), ("length", "8"), ("layers", True), ("taps", 2), ("seed", -1)]
    + [(field, 10**30) for field in vars(BRIEF)],
)
def test_a_recipe_refuses_what_is_out_of_range_or_of_another_type(field, value):
    with pytest.raises(SpecdecError, match=field):
        Recipe(**{field: value})


def test_a_recipe_holds_numpys_numbers_as_plain_ones():
    recipe = Recipe(steps=np.int64(3), learning_rate=np.float32(0.5), taps=np.arange(2))
    assert repr(recipe) == repr(Recipe(steps=3, learning_rate=0.5, taps=(0, 1)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"report_every": 0}, "report_every must be"),
        ({"held_back": -1}, "held_back must be"),
        ({"drafter": NGram()}, "no training loss; give `fit` one"),
        ({"drafter": NGram(), "loss": recurrent_loss}, "no nnx.Param to train"),
        ({"drafter": tiny_drafter("eagle", tiny_target(vocab_size=9))}, "for another target"),
    ],
)
def test_what_cannot_be_trained_is_refused(options, cause):
    with pytest.raises(SpecdecError, match=cause):
        fit(tiny_target(), random_examples(), BRIEF, **options)
