"""Saving drafters. tests/parity/record/check_exports.py loads the results in other libraries."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from specdec.checkpoints import load_drafter, save_drafter
from specdec.checkpoints.weights import named_tensors
from specdec.drafters.dflash import DFlash
from specdec.drafters.eagle3 import Eagle3
from specdec.testing.tiny import randomized, tiny_drafter, tiny_target
from tests.checkpoints.helpers import refused
from tests.parity import loaded
from tests.parity.recordings import DRAFTERS, MTP_TARGETS, Recording

ENDS = {"embed_tokens.weight", "lm_head.weight"}


def behaviour(drafter, target):
    """All that a drafter's logits depend on, whether its two ends are its own or borrowed."""
    tensors = named_tensors(drafter)
    tensors["embed_tokens.weight"] = drafter.embed(target, np.arange(target.config.vocab_size))
    tensors["lm_head.weight"] = drafter.head(target)
    return dataclasses.replace(drafter.config, vocab=None), tensors


def assert_reloads(drafter, target, folder):
    config, tensors = behaviour(drafter, target)
    new_config, new_tensors = behaviour(load_drafter(folder, target)[0], target)
    assert new_config == config
    assert new_tensors.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(new_tensors[name], tensor, err_msg=name)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.filterwarnings("error:the layout cannot state")
@pytest.mark.parametrize("name", DRAFTERS + MTP_TARGETS)
def test_a_published_drafter_survives_saving(name, tmp_path):
    target, drafter = loaded.pair(name)
    for compact in (False, True):
        assert_reloads(drafter, target, save_drafter(drafter, target, tmp_path, compact=compact))
    assert config_of(tmp_path)["specdec"]["version"] == 2


@pytest.mark.parametrize("name", ["eagle31", "dspark_reduced", "dflash_sliding"])
def test_an_export_says_what_the_librarys_own_would(name, tmp_path):
    (target, drafter), theirs = loaded.pair(name), Recording.load(name)
    save_drafter(drafter, target, tmp_path, target_name="some/model")
    stored, config = load_file(tmp_path / "model.safetensors"), config_of(tmp_path)
    assert stored.keys() - ENDS == theirs.shapes.keys() - ENDS
    nested = {"speculators_config", "transformer_layer_config", "dflash_config"}
    for key in config.keys() & theirs.config.keys() - nested - {"target_hidden_size"}:
        assert config[key] == theirs.config[key], key
    assert "was trained for some/model" in load_drafter(tmp_path, target)[1]


def test_compact_omits_a_reduced_head_that_is_the_targets_rows(tmp_path):
    target, published = loaded.pair("eagle3_reduced")
    vocab = dataclasses.replace(published.config.vocab, own_embedding=False, own_head=False)
    config = dataclasses.replace(published.config, vocab=vocab)
    drafter = randomized(lambda rngs: Eagle3(config, rngs=rngs))
    drafter.d2t = published.d2t

    whole = save_drafter(drafter, target, tmp_path / "whole")
    assert load_file(whole / "model.safetensors").keys() >= ENDS
    assert_reloads(drafter, target, whole)
    for source in (drafter, load_drafter(whole, target)[0]):
        small = save_drafter(source, target, tmp_path / "small", compact=True)
        assert not ENDS & load_file(small / "model.safetensors").keys()
        assert_reloads(drafter, target, small)


def test_dtype_rounds_the_weights_but_not_the_map(tmp_path):
    target, drafter = loaded.pair("eagle31")
    stored = load_file(
        save_drafter(drafter, target, tmp_path, dtype="float16") / "model.safetensors"
    )
    types = {name: tensor.dtype.name for name, tensor in stored.items()}
    assert (types.pop("d2t"), types.pop("t2d"), set(types.values())) == (
        "int64",
        "bool",
        {"float16"},
    )


@pytest.mark.parametrize("family", ["llama", "qwen2", "deepseek_v3"])
@pytest.mark.parametrize("method", ["eagle", "eagle3", "mtp", "dflash", "dspark"])
@pytest.mark.filterwarnings("ignore:the layout cannot state")
def test_a_drafter_built_here_survives_saving(method, family, tmp_path):
    target = tiny_target(family)
    drafter = tiny_drafter(method, target)
    assert_reloads(drafter, target, save_drafter(drafter, target, tmp_path))


@pytest.mark.parametrize(
    "change", [{"taps": (1, 2, 5)}, {"causal": (False, True)}], ids=lambda change: str(*change)
)
def test_what_the_layout_cannot_state_is_kept_with_a_warning(change, tmp_path):
    target, published = loaded.pair("dflash_full")
    config = dataclasses.replace(published.config, **change)
    drafter = randomized(lambda rngs: DFlash(config, rngs=rngs))
    with pytest.warns(UserWarning, match=f"{str(*change)}.*only specdec"):
        save_drafter(drafter, target, tmp_path)
    assert_reloads(drafter, target, tmp_path)


def test_an_export_remembers_its_target(tmp_path):
    target, drafter = loaded.pair("eagle3")
    save_drafter(drafter, target, tmp_path)
    for other in (tiny_target("qwen3", layers=7), tiny_target("llama", layers=8)):
        with refused("another target"):
            load_drafter(tmp_path, other)


def test_a_drafter_without_a_layout_is_refused(tmp_path):
    target = tiny_target()
    drafter = tiny_drafter("ngram", target)
    with refused("NGram"):
        save_drafter(drafter, target, tmp_path)
