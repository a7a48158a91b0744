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
from specdec.drafters.peagle import PEagle
from specdec.engine.loading import BUNDLED_DRAFTER
from specdec.errors import CheckpointError
from specdec.families.registry import write_layers
from specdec.families.target import FINAL
from specdec.testing.tiny import randomized, tiny_drafter, tiny_target
from specdec.train import Recipe
from specdec.train.drafters import new_drafter
from tests.checkpoints.helpers import refused
from tests.parity import loaded
from tests.parity.recordings import DRAFTERS, MTP_TARGETS, Recording, untidy, write_checkpoint

ENDS = {"embed_tokens.weight", "lm_head.weight"}
IDS = "eagle_aux_hidden_state_layer_ids"
pytestmark = pytest.mark.filterwarnings("error:.*does not know", "ignore:in this format vLLM")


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


@pytest.mark.filterwarnings("error:the .* format cannot state")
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
    restated = {"target_hidden_size", "sliding_window_non_causal"}
    for key in config.keys() & theirs.config.keys() - nested - restated:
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
@pytest.mark.filterwarnings("ignore:the .* format cannot state")
def test_a_drafter_built_here_survives_saving(method, family, tmp_path):
    target = tiny_target(family)
    drafter = tiny_drafter(method, target)
    assert_reloads(drafter, target, save_drafter(drafter, target, tmp_path))


@pytest.mark.parametrize(
    "change", [{"taps": (1, 2, 5)}, {"causal": (False, True)}], ids=lambda change: str(*change)
)
def test_what_the_format_cannot_state_is_kept_with_a_warning(change, tmp_path):
    target, published = loaded.pair("dflash_full")
    config = dataclasses.replace(published.config, **change)
    drafter = randomized(lambda rngs: DFlash(config, rngs=rngs))
    with pytest.warns(UserWarning, match=f"{str(*change)}.*only specdec"):
        save_drafter(drafter, target, tmp_path)
    assert is_sealed(tmp_path)
    assert_reloads(drafter, target, tmp_path)


def test_an_export_remembers_its_target(tmp_path):
    target, drafter = loaded.pair("eagle3")
    save_drafter(drafter, target, tmp_path)
    for other in (tiny_target("qwen3", layers=7), tiny_target("llama", layers=8)):
        with refused("another target"):
            load_drafter(tmp_path, other)


def rebuilt(name, **changes):
    """A recording's target, and a random drafter whose config differs from the recording's."""
    target, published = loaded.pair(name)
    config = dataclasses.replace(published.config, **changes)
    drafter = randomized(lambda rngs: type(published)(config, rngs=rngs))
    drafter.d2t = published.d2t
    return target, drafter


def is_sealed(folder):
    """Whether the config lacks all by which vLLM, SGLang and speculators choose a model."""
    config = config_of(folder)
    return config.keys() == {"architectures", "model_type", "specdec", "specdec_only"} and (
        (config["architectures"], config["model_type"]) == (["SpecdecDrafter"], "specdec")
    )


@pytest.mark.parametrize("name", ["eagle3_reduced", "dspark_reduced"])
def test_no_other_engine_can_take_a_headless_file_for_a_whole_one(name, tmp_path):
    vocab = dataclasses.replace(loaded.pair(name)[1].config.vocab, own_head=False)
    target, drafter = rebuilt(name, vocab=vocab)
    assert not is_sealed(save_drafter(drafter, target, tmp_path))
    assert is_sealed(save_drafter(drafter, target, tmp_path, compact=True))
    with refused("without compact"):
        save_drafter(drafter, target, tmp_path, compact=True, format="speculators")
    assert is_sealed(BUNDLED_DRAFTER)


@pytest.mark.parametrize(
    "name", ["speculators_dflash", "speculators_dflash_bidirectional", "dspark"]
)
def test_vllm_is_told_that_no_layer_is_causal(name, tmp_path):
    target, drafter = loaded.pair(name)
    config = config_of(save_drafter(drafter, target, tmp_path, format="speculators"))
    assert config["sliding_window_non_causal"] is True


def test_a_mix_of_causal_layers_that_vllm_cannot_be_told_is_reported(tmp_path):
    target, drafter = loaded.pair("speculators_dflash_sliding")
    with pytest.warns(UserWarning, match="vLLM"):
        assert not config_of(save_drafter(drafter, target, tmp_path))["sliding_window_non_causal"]


def test_taps_are_saved_rising_and_counted_and_fuse_the_same(tmp_path):
    target, drafter = rebuilt("eagle31", taps=(6, 2, 4, 1), norm_before_fc=True, fc_norm=True)
    config = config_of(save_drafter(drafter, target, tmp_path))
    assert config[IDS] == [1, 2, 4, 6]
    assert config["transformer_layer_config"]["num_aux_hidden_states"] == 4
    states, again = untidy("states", (7, 1, 32)), load_drafter(tmp_path, target)[0]
    old, new = (one.fuse(tuple(states[tap] for tap in one.taps)) for one in (drafter, again))
    np.testing.assert_allclose(new, old, atol=1e-5)


def test_dflashs_taps_are_saved_rising_too(tmp_path):
    target, drafter = rebuilt("dflash_full", taps=(FINAL, 3, 1))
    config = config_of(save_drafter(drafter, target, tmp_path))
    assert config["dflash_config"]["target_layer_ids"] == [0, 2, 4]
    old, new = drafter.fc.weight[...], load_file(tmp_path / "model.safetensors")["fc.weight"]
    np.testing.assert_array_equal(new.reshape(32, 3, 32), np.reshape(old, (32, 3, 32))[:, ::-1])


@pytest.mark.parametrize(
    ("family", "taps", "nested"),
    [
        ("llama", (1, 3, 4, 5), [0, 2, 3, 4]),
        ("deepseek_v3", (2, 3, 5), [1, 2, 4]),
        ("deepseek_v3", (3, 4, 5), [3, 4, 5]),
    ],
)
def test_specforges_format_gives_each_engine_the_ids_that_it_expects(
    family, taps, nested, tmp_path
):
    target = tiny_target(family, layers=6)
    drafter = new_drafter(target, [], Recipe(taps=taps))
    config = config_of(save_drafter(drafter, target, tmp_path, format="specforge"))
    assert (config["architectures"], config["model_type"]) == (["LlamaForCausalLMEagle3"], "llama")
    assert (config[IDS], config["eagle_config"][IDS]) == (list(taps), nested)
    assert (config["fc_norm"], config["norm_output"], config["draft_vocab_size"]) == (
        True,
        True,
        67,
    )
    roots = {name.partition(".")[0] for name in load_file(tmp_path / "model.safetensors")}
    assert roots == {"fc", "fc_norm", "midlayer", "norm", "lm_head"}
    assert_reloads(drafter, target, tmp_path)


@pytest.mark.parametrize(
    ("name", "asked"),
    [("eagle31", "specforge"), ("dspark", "zlab"), ("eagle1", "speculators"), ("eagle3", "gguf")],
)
def test_a_format_that_cannot_hold_the_drafter_is_refused(name, asked, tmp_path):
    target, drafter = loaded.pair(name)
    with pytest.raises(CheckpointError, match=f"{asked}' cannot hold"):
        save_drafter(drafter, target, tmp_path, format=asked)
    assert not any(tmp_path.iterdir())


def test_a_type_too_narrow_for_the_weights_is_refused(tmp_path):
    target, drafter = rebuilt("eagle3")
    drafter.norm.weight.set_value(np.full(32, 1e5, "f"))
    with pytest.raises(CheckpointError, match=r"norm\.weight has values too large for float16"):
        save_drafter(drafter, target, tmp_path, dtype="float16")


def test_a_new_drafter_rotates_whole_heads_as_every_format_does():
    assert loaded.target("glm4_moe").config.layers[0].attention.rope.fraction == 0.5
    assert write_layers([loaded.target("glm4_moe").config.draft_layer], "llama")["head_dim"] == 12


def test_p_eagles_mask_follows_its_taps_into_rising_order(tmp_path):
    target = tiny_target()
    config = dataclasses.replace(tiny_drafter("peagle", target).config, taps=(2, 0, 1))
    drafter = randomized(lambda rngs: PEagle(config, rngs=rngs))
    saved, _ = load_drafter(save_drafter(drafter, target, tmp_path), target)
    assert saved.taps == (0, 1, 2)
    before, after = (x.mask_hidden[0, 0] @ x.fc.weight[...].T for x in (drafter, saved))
    np.testing.assert_allclose(after, before, atol=1e-5)


def test_p_eagle_is_read_from_an_eagle3_format_with_vllms_keys(tmp_path):
    target, state = tiny_target(), untidy("mask", (1, 96))
    drafter = new_drafter(target, [], Recipe())
    folder = save_drafter(drafter, target, tmp_path / "eagle3", format="specforge")
    tensors = load_file(folder / "model.safetensors") | {"mask_hidden": state}
    write_checkpoint(tmp_path / "peagle", config_of(folder) | {"pard_token": 9}, tensors)
    found, _ = load_drafter(tmp_path / "peagle", target)
    assert (type(found), found.config.mask_token_id) == (PEagle, 9)
    np.testing.assert_array_equal(found.mask_hidden[0], state)
