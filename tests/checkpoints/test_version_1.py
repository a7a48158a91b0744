"""Drafters that release 0.1.0 exported, and what it said that they hold.

In `version-1/`, each is that release's `tiny_drafter` for a `tiny_target` whose norms have an
epsilon of 1e-5, saved in bfloat16. `expected.json` has its config and its weights' checksums, as
the release loaded them again.
"""

import dataclasses
import json
import shutil
import zlib
from pathlib import Path

import pytest

from specdec.checkpoints import load_drafter, load_target, save_drafter
from specdec.checkpoints.weights import named_tensors
from specdec.families.fingerprint import fingerprint
from specdec.testing import tiny_target
from tests.checkpoints.helpers import ABSENT, assert_same_weights, write

EXPORTS = Path(__file__).with_name("version-1")
EXPECTED = json.loads((EXPORTS / "expected.json").read_text())


def stated(found, expected):
    """`found`, without the fields that were added since."""
    if isinstance(expected, dict):
        return {key: stated(found[key], value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [stated(*pair) for pair in zip(found, expected, strict=True)]
    return found


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", EXPECTED)
def test_an_export_opens_as_it_was_meant(name):
    expected = EXPECTED[name]
    drafter, _ = load_drafter(EXPORTS / name, tiny_target(expected["family"]))
    assert stated(dataclasses.asdict(drafter.config), expected["config"]) == expected["config"]
    sums = {key: zlib.crc32(tensor.tobytes()) for key, tensor in named_tensors(drafter).items()}
    assert sums == expected["weights"]


def test_an_export_may_be_saved_over(tmp_path):
    folder, target = shutil.copytree(EXPORTS / "eagle", tmp_path / "out"), tiny_target()
    drafter, _ = load_drafter(folder, target)
    save_drafter(drafter, target, folder, compact=True)
    assert_same_weights(load_drafter(folder, target)[0], drafter)


def test_a_glm_model_keeps_its_fingerprint_though_its_latent_norms_changed(tmp_path):
    target = load_target(write(tmp_path, "glm4_moe_lite", latent_norm_eps=ABSENT))
    assert target.config.layers[0].attention.latent_eps == 1e-3
    assert fingerprint(target) == "ad695494a5ed5ab3"
