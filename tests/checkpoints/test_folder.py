"""Where a checkpoint may be written, and what is left when writing or the disk fails."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specdec.checkpoints import load_drafter, load_target, save_drafter, save_target
from specdec.checkpoints.folder import check_writable
from tests.checkpoints.helpers import assert_same_weights, refused, write
from tests.parity import loaded


@pytest.fixture(scope="module")
def pair():
    target, drafter = loaded.pair("eagle3")
    target.embed_tokens(np.arange(target.config.vocab_size))  # saving compiles this alone
    return drafter, target


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fine_tuned_elsewhere(folder, pair):
    weights = save_drafter(*pair, folder) / "model.safetensors"
    save_file({name: tensor.copy() for name, tensor in load_file(weights).items()}, weights)


OCCUPANTS = {
    "a published target": lambda folder, pair: write(folder, "llama"),
    "a published drafter": lambda folder, pair: write(folder, "eagle3"),
    "a saved target": lambda folder, pair: save_target(pair[1], folder),
    "lone weights": lambda folder, pair: (write(folder, "llama") / "config.json").unlink(),
    "pickled weights": lambda folder, pair: (folder / "pytorch_model.bin").write_text("x"),
    "another config": lambda folder, pair: (folder / "config.json").write_text("// settings"),
    "a drafter that was fine-tuned elsewhere": fine_tuned_elsewhere,
}


@pytest.mark.parametrize("occupant", OCCUPANTS)
def test_a_drafter_overwrites_nothing_else(occupant, pair, tmp_path):
    OCCUPANTS[occupant](tmp_path, pair)
    (tmp_path / "state").mkdir()
    before = contents(tmp_path)
    with refused(str(tmp_path), "empty folder"):
        save_drafter(*pair, tmp_path)
    assert contents(tmp_path) == before


def test_a_target_overwrites_only_a_saved_target(pair, tmp_path):
    for folder in (write(tmp_path / "theirs", "llama"), save_drafter(*pair, tmp_path / "drafter")):
        with refused("empty folder"):
            save_target(pair[1], folder)
    save_target(loaded.target("qwen2"), tmp_path / "ours")
    assert_same_weights(load_target(save_target(pair[1], tmp_path / "ours")), pair[1])


def test_a_training_runs_files_leave_a_folder_empty(tmp_path):
    for name in ("state", "answers", ".git", "shared"):
        (tmp_path / name).mkdir()
    assert check_writable(tmp_path, beside=["shared"]) == tmp_path
    with refused("holds shared"):
        check_writable(tmp_path)


def test_checking_makes_nothing_and_refuses_a_file(tmp_path):
    check_writable(tmp_path / "new" / "deeper")
    assert not any(tmp_path.iterdir())
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file" / "below"):
        with refused("file is not a folder"):
            check_writable(path)


@pytest.mark.parametrize("kind", ["drafter", "target"])
@pytest.mark.parametrize("damage", ["one bit", "zeros"])
def test_damaged_weights_are_refused(kind, damage, pair, tmp_path):
    save_drafter(*pair, tmp_path) if kind == "drafter" else save_target(pair[1], tmp_path)
    data = np.memmap(tmp_path / "model.safetensors", np.uint8)
    if damage == "zeros":
        data[len(data) // 2 :] = 0
    else:
        data[-9] ^= 1
    data.flush()
    with refused("model.safetensors is damaged"):
        load_drafter(tmp_path, pair[1]) if kind == "drafter" else load_target(tmp_path)


def test_equal_drafters_give_equal_files(pair, tmp_path):
    first, second = (save_drafter(*pair, tmp_path / name) / "model.safetensors" for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_a_failed_write_names_the_file_and_leaves_the_older_checkpoint(pair, tmp_path, monkeypatch):
    new = loaded.pair("eagle31")[1]
    (save_drafter(*pair, tmp_path) / "notes.txt").write_text("kept")
    before = contents(tmp_path)

    def disk_fills(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_fills)
        with pytest.raises(ValueError, match=f"{tmp_path}/model.safetensors: No space left"):
            save_drafter(new, pair[1], tmp_path)
    assert contents(tmp_path) == before
    assert_same_weights(load_drafter(save_drafter(new, pair[1], tmp_path), pair[1])[0], new)
    assert contents(tmp_path).keys() == before.keys()


def test_the_next_export_clears_up_after_a_killed_one(pair, tmp_path, monkeypatch):
    folder, replace, moments = tmp_path / "out", Path.replace, []

    def remembered(path, to):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        return replace(path, to)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", remembered)
        save_drafter(*pair, folder)
        save_drafter(loaded.pair("eagle31")[1], pair[1], folder)
    assert len(moments) == 4
    for killed in moments:
        assert any(killed.glob(".*/model.safetensors"))
        save_drafter(*pair, killed)
        assert sorted(os.listdir(killed)) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("/home/someone/model", None),
        ("~/model", None),
        ("../model", None),
        ("local/model", None),
        ("some/model@v2", "some/model"),
        ("/home/someone/hub/models--some--model/snapshots/abc", "some/model"),
    ],
)
def test_an_export_holds_no_local_path(name, stored, pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("local/model").mkdir(parents=True)
    text = (save_drafter(*pair, "out", target_name=name) / "config.json").read_text()
    assert name not in text
    assert json.loads(text)["speculators_config"]["verifier"]["name_or_path"] == stored
