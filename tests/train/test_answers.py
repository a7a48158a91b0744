"""Stored answers are whole, are those of the prompts asked for, and end where the engine's do."""

import os
import re

import filelock
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import SpecdecError
from specdec.testing.tiny import tiny_target
from specdec.train import Answers, Example, answers, shards
from tests.train import words
from tests.train.files import files_of_at_most, flipped

TARGET = tiny_target(layers=1)
OPTIONS = {"length": 32, "max_new_tokens": 12}


@pytest.fixture
def echo(tmp_path, monkeypatch):
    """Answers with no engine: each prompt is its own answer."""

    def answer(self, prompts, seed):
        return [Example.of(prompt, prompt) for prompt in prompts]

    monkeypatch.setattr(Answers, "_answer", answer)
    return Answers(TARGET, None, tmp_path, **OPTIONS)


def ids(examples):
    return [example.tokens.tolist() for example in examples]


@pytest.mark.parametrize("form", [np.array, jnp.array, lambda rows: list(np.array(rows)), tuple])
def test_prompts_are_known_by_their_content(tmp_path, echo, form):
    source, first = Answers(TARGET, None, tmp_path, length=256), [[3] * 200] * 8
    second = [*first[:4], [3] * 100 + [4] + [3] * 99, *first[5:]]
    with np.printoptions(threshold=10):
        for prompts in (first, second):
            assert ids(source.to(form(prompts))) == [prompt * 2 for prompt in prompts]
    source.to(first)
    assert len(list(tmp_path.glob("*.npz"))) == 2


def test_a_shard_of_other_prompts_is_refused(tmp_path, echo):
    echo.to([[1, 2]])
    (path,) = tmp_path.glob("*.npz")
    shards.save(path, [Example.of([1, 3], [4])])
    with pytest.raises(SpecdecError, match=f"{path.name} holds the answers to other prompts"):
        echo.to([[1, 2]])


def test_no_flipped_bit_changes_an_answer(tmp_path):
    examples = [Example.of(row[:4], row[4:]) for row in np.arange(60).reshape(5, 12)]
    shards.save(path := tmp_path / "shard.npz", examples)
    refusals = []
    for at in range(size := path.stat().st_size):
        with flipped(path, at, 1 << at % 8):
            try:
                np.testing.assert_equal(shards.load(path), examples)  # a date may flip unseen
            except SpecdecError as error:
                refusals.append(str(error))
    assert len(refusals) > size / 2
    assert set(refusals) == {f"{path} is damaged; delete it to have it answered again"}


def test_what_a_kill_left_is_deleted_but_not_what_is_being_written(tmp_path, echo):
    dead, live = (tmp_path / f"v1-{'0' * 16}-{digit * 16}.partial" for digit in "12")
    for path in (dead, live, other := tmp_path / "film.partial"):
        path.write_text("half")
    with filelock.FileLock(live.with_suffix(".lock")):
        echo.to([[1]])
    assert set(tmp_path.glob("*.partial")) == {live, other}


def test_a_failed_write_names_the_file_and_leaves_nothing(tmp_path, echo):
    echo.to([])  # whatever it compiles is cached while there is room
    with files_of_at_most(100), pytest.raises(SpecdecError) as failure:
        echo.to([[1, 2]])
    assert re.fullmatch(rf"cannot write {tmp_path}/\S+\.npz: File too large", str(failure.value))
    assert [name for name in os.listdir(tmp_path) if not name.endswith(".lock")] == []


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [([[1], []], "prompt 2 has 0"), ([[1] * 32], "room"), ([[67]], "vocabulary"), (["a"], "ids")],
)
def test_bad_prompts_are_refused_before_any_is_answered(
    tmp_path, echo, monkeypatch, prompts, cause
):
    monkeypatch.setattr(answers, "SHARD", 1)
    with pytest.raises(SpecdecError, match=cause):
        echo.to(prompts)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["max_new_tokens", "batch_size", "seed"])
def test_its_numbers_have_limits(tmp_path, name):
    with pytest.raises(SpecdecError, match=f"{name} can be at most"):
        Answers(TARGET, None, tmp_path, **{name: 10**30})


def test_answers_end_at_the_tokenizers_own_eos(tmp_path):
    prompts = [[a, 7] for a in range(30)]

    def answered(tokenizer, folder):
        return ids(Answers(TARGET, tokenizer, tmp_path / folder, **OPTIONS).to(prompts))

    longer, tokenizer = answered(None, "first"), words.tokenizer()
    eos = next(token for x in longer for token in x[2:-1] if token < len(words.WORDS))
    tokenizer.inner.eos_token = words.WORDS[eos]
    wanted = [x[: x.index(eos, 2) + 1] if eos in x[2:] else x for x in longer]
    assert answered(tokenizer, "new") == wanted
    assert ids(shards.load(*tmp_path.glob("new/*.npz"))) == wanted
    assert answered(tokenizer.inner, "first") == wanted
    assert len(list(tmp_path.glob("first/*.npz"))) == 1
    assert answered(None, "new") == longer


def test_an_eos_that_the_configs_name_already_renames_no_shard(tmp_path, echo):
    for tokenizer in (words.tokenizer(), None):
        Answers(tiny_target(layers=1, eos_ids=(words.END,)), tokenizer, tmp_path).to([[5]])
    assert len(list(tmp_path.glob("*.npz"))) == 1


def test_an_answer_that_a_nan_cut_short_is_not_kept(tmp_path):
    prompts = [[a, 7] for a in range(30)]
    sound = ids(Answers(TARGET, None, tmp_path / "sound", **OPTIONS).to(prompts))
    broken, token = tiny_target(layers=1), sound[0][6]
    broken.embed_tokens.weight[...] = broken.embed_tokens.weight[...].at[token].set(jnp.nan)
    wanted = [x[:2] if token in x[:-1] else x for x in sound]
    source = Answers(broken, None, tmp_path / "broken", **OPTIONS)
    for _ in ("made", "stored"):
        with pytest.warns(UserWarning, match=r"the target failed on \d+ of 30 prompts"):
            assert ids(source.to(prompts)) == wanted
    with pytest.raises(SpecdecError, match="failed on every prompt"):
        source.to([[token]])
    assert len(list(tmp_path.glob("broken/*.npz"))) == 1
