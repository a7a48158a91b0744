"""MTP layers inside a target's checkpoint."""

import numpy as np
import pytest

from specdec.checkpoints import has_mtp, load_mtp, load_target, save_target, tensors
from specdec.testing.tiny import tiny_drafter
from tests.checkpoints.helpers import ABSENT, assert_same_weights, refused, shard, write
from tests.parity import loaded
from tests.parity.recordings import Recording

NAME, PREFIX = "deepseek_v3", "model.layers.3."
STORED = Recording.load(NAME).tensors()
MTP_TENSORS = [name for name in STORED if name.startswith(PREFIX)]


def without_tensors(folder):
    return write(folder, NAME, dict.fromkeys(MTP_TENSORS, ABSENT))


def without_shard(folder):
    shard(folder, NAME, lambda name: f"{'mtp' if name in MTP_TENSORS else 'main'}.safetensors")
    assert has_mtp(folder)
    (folder / "mtp.safetensors").unlink()
    return folder


@pytest.mark.parametrize("strip", [without_tensors, without_shard])
def test_a_stripped_checkpoint_loads_but_has_no_mtp(strip, tmp_path):
    target = load_target(strip(tmp_path), dtype="float32")
    assert_same_weights(target, loaded.target(NAME))
    assert not has_mtp(tmp_path)
    with refused("no MTP weights"):
        load_mtp(tmp_path, target)


@pytest.mark.filterwarnings("error")
def test_a_layer_that_the_config_does_not_count_is_still_found(tmp_path):
    target = load_target(write(tmp_path, NAME, num_nextn_predict_layers=0), dtype="float32")
    assert_same_weights(target, loaded.target(NAME))
    assert_same_weights(load_mtp(tmp_path, target)[0], loaded.pair(NAME)[1])


def test_each_missing_tensor_is_named(tmp_path):
    for name in (k for k in MTP_TENSORS if ".experts." not in k or ".experts.0." in k):
        with refused(f"missing tensor {name}"):
            load_mtp(write(tmp_path, NAME, {name: ABSENT}), loaded.target(NAME))


def test_copies_of_the_targets_ends_are_borrowed_and_others_are_kept(tmp_path):
    ends = {
        f"{PREFIX}embed_tokens.weight": STORED["model.embed_tokens.weight"],
        f"{PREFIX}shared_head.head.weight": -STORED["lm_head.weight"],
    }
    mtp, notes = load_mtp(write(tmp_path, NAME, ends), loaded.target(NAME))
    assert mtp.embed_tokens is None
    np.testing.assert_array_equal(mtp.head(loaded.target(NAME)), -STORED["lm_head.weight"])
    assert {"borrows the target's embedding", "uses its own head"} <= set(notes)


@pytest.mark.parametrize("other", ["llama", "glm4_moe_lite"])
def test_another_models_layer_is_refused(other, tmp_path):
    with refused("another target"):
        load_mtp(write(tmp_path, NAME), loaded.target(other))


def test_it_is_saved_under_the_published_names(tmp_path):
    target, mtp = loaded.pair(NAME)
    save_target(target, tmp_path, mtp=mtp)
    assert set(tensors.tensor_names(tmp_path)) == STORED.keys()
    assert_same_weights(load_mtp(tmp_path, load_target(tmp_path, dtype="float32"))[0], mtp)


def test_a_layer_unlike_the_targets_cannot_be_saved_inside_it(tmp_path):
    mtp = tiny_drafter("mtp", loaded.target("llama"))
    with refused("save_drafter"):
        save_target(loaded.target(NAME), tmp_path, mtp=mtp)
