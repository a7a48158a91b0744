"""A run's folder: only our own files are touched, and only a whole state is resumed."""

import os
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

from specdec import SpecdecError
from specdec.testing.tiny import tiny_target
from specdec.train import TrainState, fit, folder
from specdec.train.folder import RunFolder
from specdec.train.resume import Saved
from tests.train.files import contents, files_of_at_most, flipped, plant

# Random bits do not compress, so that a flipped one still decodes.
WEIGHTS = np.random.default_rng(0).integers(0, 2**32, 4096, np.uint32)


def state_at(step):
    return TrainState({"weights": jnp.asarray(WEIGHTS)}, (), jnp.int32(step))


def saved(path):
    return Saved(RunFolder(path), {"steps": 9}, {"rate": 0.5})


@pytest.fixture
def run(tmp_path):
    saved(tmp_path).save(state_at(4), [[4, 2.5]])
    return tmp_path


@pytest.mark.parametrize(
    "file",
    ["notes.txt", "1/photo.jpg", "1/notes", "1/.git/HEAD", "7", "1.orbax-checkpoint-tmp/default/x"],
)
def test_a_strangers_folder_is_refused_before_any_work(tmp_path, file):
    before = plant(tmp_path, file)
    with pytest.raises(SpecdecError, match=f"holds {file.split('/')[0]}, which is not from"):
        fit(tiny_target(), [], folder=tmp_path)
    assert contents(tmp_path) == before


def test_other_files_may_join_a_run_but_no_numbered_folder(run):
    plant(run, "plots/loss.png")
    saved(run).save(state_at(6), [])
    assert sorted(os.listdir(run)) == ["6", "plots"]
    plant(run, "2/loss.png")
    with pytest.raises(SpecdecError, match="holds 2, which"):
        saved(run)


def test_what_a_kill_left_is_deleted_even_if_the_run_had_finished(run):
    for name in ("2", "3", "6.orbax-checkpoint-tmp"):
        shutil.copytree(run / "4", run / name)
    shutil.rmtree(run / "2/notes")
    assert int(saved(run).restore(state_at(0))[0].step) == 4
    assert os.listdir(run) == ["4"]


def test_a_flipped_bit_in_the_arrays_is_refused(run):
    path = max(contents(run), key=lambda path: path.stat().st_size)
    with flipped(path, 8000), pytest.raises(SpecdecError, match="arrays fail their checksum"):
        saved(run).restore(state_at(0))
    state, history = saved(run).restore(state_at(0))
    np.testing.assert_equal((np.asarray(state.drafter["weights"]), history), (WEIGHTS, [[4, 2.5]]))


def test_any_flipped_bit_in_the_notes_is_refused(run):
    path = run / "4/notes/metadata"
    for at in range(path.stat().st_size):
        with flipped(path, at), pytest.raises(SpecdecError, match="the training state in"):
            saved(run)


def test_a_state_of_another_format_is_refused(run, monkeypatch):
    monkeypatch.setattr(folder, "VERSION", 2)
    with pytest.raises(SpecdecError, match="in format 1"):
        saved(run)


def test_a_failed_write_is_one_line_and_keeps_the_last_state(run, capfd, caplog):
    before, writer, state = contents(run / "4"), saved(run), state_at(6)
    with files_of_at_most(8000), pytest.raises(SpecdecError) as failure:
        writer.save(state, [])
    assert re.fullmatch(f"cannot write {run}/6: File too large", str(failure.value))
    assert (capfd.readouterr().err, caplog.text, contents(run / "4")) == ("", "", before)
