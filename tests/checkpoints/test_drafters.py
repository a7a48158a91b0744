"""Drafter formats.

tests/parity holds one format of each method to its reference. Here the same drafter is spelled in
each other format, and must load as the same module.
"""

from dataclasses import replace

import numpy as np
import pytest

from specdec.checkpoints import load_drafter, load_target, save_target
from specdec.checkpoints.weights import named_tensors
from specdec.drafters.model import ModelDrafter
from specdec.families.target import FINAL
from specdec.testing.tiny import tiny_drafter, tiny_target
from tests.checkpoints.helpers import ABSENT, assert_same_weights, refused, write
from tests.parity import loaded
from tests.parity.recordings import Recording, write_checkpoint

IDS = "eagle_aux_hidden_state_layer_ids"


def respell(folder, name, rename=str, **keys):
    """A speculators recording with a flat config of its decoder's keys and these."""
    recording = Recording.load(name)
    tensors = {rename(key): tensor for key, tensor in recording.tensors().items()}
    return write_checkpoint(folder, recording.config["transformer_layer_config"] | keys, tensors)


def midlayer(name):
    return name.replace("layers.0.", "midlayer.")


def assert_loads_as(name, folder):
    target, expected = loaded.pair(name)
    drafter, _ = load_drafter(folder, target)
    assert type(drafter) is type(expected)
    assert drafter.config == expected.config
    assert_same_weights(drafter, expected)


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "LlamaForCausalLMEagle3"])
def test_eagle3_in_the_original_format(architecture, tmp_path):
    assert_loads_as("eagle3", respell(tmp_path, "eagle3", midlayer, architectures=[architecture]))


@pytest.mark.parametrize(("rename", "depth"), [(midlayer, 7), (midlayer, 32), (str, 7)])
def test_eagle3_has_one_layer_though_its_config_repeats_a_targets_depth(rename, depth, tmp_path):
    keys = {"num_hidden_layers": depth, "layer_types": ["full_attention"] * depth}
    keys |= {"architectures": ["LlamaForCausalLMEagle3"]}
    assert_loads_as("eagle3", respell(tmp_path, "eagle3", rename, **keys))


def test_eagle3_in_deepspecs_format(tmp_path):
    keys = {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 3, 5]}
    keys |= {"num_target_layers": 7, "draft_vocab_size": 29, "fc_norm": True, "norm_output": True}
    assert_loads_as("eagle31", respell(tmp_path, "eagle31", **keys))


@pytest.mark.parametrize("rename", [str, midlayer])
def test_eagle3_with_mla(rename, tmp_path):
    target = loaded.target("deepseek_v3")
    expected = tiny_drafter("eagle3", target)
    (layer,) = expected.config.layers
    layer = replace(layer, attention=replace(layer.attention, latent_eps=layer.norm_eps))
    config = Recording.load("deepseek_v3").config | {
        "architectures": ["Eagle3DeepseekV2ForCausalLM"],
        "model_type": "kimi_k2",
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "intermediate_size": expected.config.layers[0].mlp.width,
        "draft_vocab_size": expected.config.vocab.draft_size,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in expected.taps]},
    }
    tensors = {rename(name): tensor for name, tensor in named_tensors(expected).items()}
    drafter, _ = load_drafter(write_checkpoint(tmp_path, config, tensors), target)
    assert drafter.config == replace(expected.config, layers=(layer,))
    assert_same_weights(drafter, expected)


DSPARK = {"target_layer_ids": [0, 3], "mask_token_id": 5, "markov_rank": 6}
DSPARK |= {"enable_confidence_head": True, "confidence_head_with_markov": True}


@pytest.mark.parametrize(
    "keys",
    [
        {"architectures": ["Qwen3DSparkModel"], **DSPARK},
        {"architectures": ["DSparkDraftModel"], "dflash_config": DSPARK},
        {
            "architectures": ["DFlashDraftModel"],
            "dflash_config": DSPARK | {"projector_type": "dspark"},
        },
    ],
    ids=["DeepSpec", "SpecForge", "SpecForge by projector"],
)
def test_dspark_in_other_formats(keys, tmp_path):
    assert_loads_as("dspark", respell(tmp_path, "dspark", block_size=3, **keys))


def test_dflash_in_angelslims_format(tmp_path):
    keys = {"architectures": ["QwenDFlashDraftModel"], "num_anchors": 512, "loss_decay_gamma": 7.0}
    assert_loads_as("dflash_full", write(tmp_path, "dflash_full", **keys))


@pytest.mark.parametrize(
    "names", [{}, {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}]
)
def test_dflash_in_torchspecs_format_where_num_target_layers_counts_taps(names, tmp_path):
    recording = Recording.load("dflash_full")
    keys = recording.config | recording.config["dflash_config"] | {"dflash_config": None}
    keys |= {"model_type": "dflash", "target_num_hidden_layers": keys["num_target_layers"]}
    keys["num_target_layers"] = len(keys["target_layer_ids"])
    renamed = {f"{ours}.weight": f"{theirs}.weight" for ours, theirs in names.items()}
    tensors = {renamed.get(name, name): x for name, x in recording.tensors().items()}
    assert_loads_as("dflash_full", write_checkpoint(tmp_path, keys, tensors))


def test_speculators_dspark_without_sample_from_anchor_leaves_the_first_slot_out(tmp_path):
    def stating(drafts):
        proposal = {"proposal_methods": [{"speculative_tokens": drafts}]}
        keys = {"block_size": 8, "sample_from_anchor": ABSENT, "speculators_config": proposal}
        return write(tmp_path, "dspark", **keys)

    drafter, _ = load_drafter(stating(7), loaded.target("llama"))
    assert (drafter.config.sample_from_anchor, drafter.max_draft_tokens) == (False, 7)
    with refused("speculative_tokens", "sample_from_anchor"):
        load_drafter(stating(8), loaded.target("llama"))


def test_deepspecs_dflash_drafts_from_the_anchors_slot(tmp_path):
    keys = {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0}
    drafter, _ = load_drafter(write(tmp_path, "dflash_full", **keys), loaded.target("qwen3"))
    assert type(drafter).__name__ == "DFlash"
    assert drafter.config.sample_from_anchor
    assert drafter.max_draft_tokens == drafter.config.block_size


@pytest.mark.parametrize(
    ("name", "keys", "window", "causal"),
    [
        ("dflash_full", {"causal": True}, None, True),
        ("dflash_full", {"causal_head": True}, None, True),
        ("dflash_full", {"use_swa": True, "swa_window_size": 8}, 8, False),
        ("dflash_full", {"use_swa": True, "swa_window_size": 8, "causal": True}, 8, True),
    ],
)
def test_dflashs_masks_as_vllm_and_jetspec_spell_them(name, keys, window, causal, tmp_path):
    section = Recording.load(name).config["dflash_config"] | keys
    drafter, _ = load_drafter(write(tmp_path, name, dflash_config=section), loaded.target("qwen3"))
    assert {layer.attention.window for layer in drafter.config.layers} == {window}
    assert set(drafter.config.causal) == {causal}


def test_what_trainers_leave_behind_changes_nothing(tmp_path):
    decoder = Recording.load("eagle3").config["transformer_layer_config"]
    tensors = {"verifier_norm.weight": np.ones(32, "f")}
    tensors |= {"d2t": np.zeros(67, np.int64), "t2d": np.zeros(67, bool)}
    copied = decoder | {"layer_types": ["full_attention"] * 7}
    assert_loads_as("eagle3", write(tmp_path, "eagle3", tensors, transformer_layer_config=copied))


def test_dflash_without_layer_ids_spreads_its_taps(tmp_path):
    config = {"dflash_config": {"mask_token_id": 1}, "num_target_layers": 7}
    folder = write(tmp_path, "dflash_scaled", **config)
    assert load_drafter(folder, loaded.target("llama"))[0].taps == (2, 5)


@pytest.mark.parametrize(
    ("keys", "taps"),
    [
        ({}, (2, 3, 4)),
        ({"target_layer_ids": [-1, 2, 6]}, (0, 3, FINAL)),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3, 7]}, (1, 3, 7)),
        ({"aux_hidden_state_layer_ids": [0, 3, 6]}, (0, 3, 6)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}}, (2, 4, 6)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 3, 7]}}, (2, 3, 7)),
        ({"eagle_config": {IDS: [2, 3, 6]}}, (3, 4, 7)),
        ({"eagle_config": {IDS: [0, 3, 5]}}, (1, 4, 6)),
        ({"eagle_config": {IDS: [1, 3, 5]}, IDS: [2, 4, 6]}, (2, 4, 6)),
        ({"eagle_config": {IDS: [2, 4, 6]}, IDS: [2, 4, 6]}, (2, 4, 6)),
    ],
)
def test_each_key_counts_layers_in_its_own_way(keys, taps, tmp_path):
    folder, target = respell(tmp_path, "eagle3", midlayer, **keys), loaded.target("llama")
    drafter, notes = load_drafter(folder, target)
    assert drafter.taps == taps
    assert any(f"after layers {taps[0]}, {taps[1]}, " in note for note in notes)
    assert load_drafter(folder, target, taps=[1, 5, FINAL])[0].taps == (1, 5, FINAL)


@pytest.mark.parametrize(
    ("name", "taps", "words"),
    [
        ("eagle3", (1, 2, 8), ["taps", "7 layers"]),
        ("eagle3", (1, 2), ["taps", "2", "3"]),
        ("eagle1", (1,), ["taps"]),
    ],
)
def test_wrong_taps_are_refused(name, taps, words, tmp_path):
    with refused(*words):
        load_drafter(write(tmp_path, name), loaded.target("llama"), taps=taps)


@pytest.mark.parametrize("name", ["eagle1", "eagle3_reduced", "dflash_full", "dspark_reduced"])
def test_each_missing_tensor_is_named(name, tmp_path):
    recording = Recording.load(name)
    target = loaded.target(recording.facts["target"])
    for key in recording.shapes.keys() - {"embed_tokens.weight", "t2d"}:
        if not key.startswith("layers.1."):
            with refused("missing", key):
                load_drafter(write(tmp_path, name, {key: ABSENT}), target)


@pytest.mark.parametrize(
    ("name", "extra"),
    [("eagle3", "input_norm.weight"), ("eagle1", "norm.weight"), ("dspark", "fc_norm.0.weight")],
)
def test_an_extra_norm_is_not_ignored(name, extra, tmp_path):
    with refused(f"unknown tensor {extra}"):
        load_drafter(write(tmp_path, name, {extra: np.ones(32, "f")}), loaded.target("llama"))


@pytest.mark.parametrize(
    ("name", "keys", "word"),
    [
        ("eagle3", {"speculators_model_type": "peagle"}, "mask_token_id"),
        ("eagle3", {"tensors": {"mask_hidden": np.ones((1, 1, 96), "f")}}, "tensor mask_hidden"),
        ("eagle3", {"specdec": {"version": 2, "lookup": 65}}, "lookup can be at most 64"),
        ("peagle", {"pard_token": 6}, "mask_token_id and pard_token disagree"),
        ("peagle", {"mask_token_id": 67}, "outside the vocabulary"),
        ("peagle", {"specdec": {"version": 2, "lookup": 4}}, "lookup means nothing"),
        ("speculators_dflash2", {"conv_group_size": 5}, "must divide the hidden size"),
        ("speculators_dflash2", {"conv_kernel_size": 5}, "conv_kernel_size can be at most 4"),
        ("speculators_dflash2", {"selector_top_k": 68}, "selector_top_k can be at most 67"),
        ("eagle3", {"speculators_model_type": "medusa"}, "medusa"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("eagle3", {"specdec": {"version": 3}}, "upgrade"),
        ("eagle3", {"specdec": {"version": 1, "new_alignment": True}}, "new_alignment"),
        ("eagle1", {"architectures": ["Gemma4Eagle3Model"]}, "Gemma4Eagle3Model"),
        ("speculators_dflash", {"speculators_model_type": "dflash2"}, "reduced vocabulary"),
        ("dspark", {"markov_head_type": "gated"}, "gated"),
        ("dspark", {"markov_head_type": "rnn"}, "rnn"),
        ("dspark", {"markov_rank": 0}, "confidence head"),
        ("dspark", {"mask_token_id": None}, "mask_token_id"),
        ("dspark", {"mask_token_id": 67}, "mask_token_id"),
        ("dflash_full", {"architectures": ["DFlash2DraftModel"]}, "candidate_selector"),
        ("dflash_full", {"architectures": ["K3DSparkModel"]}, "DSpark with MLA"),
        ("dflash_full", {"projector_type": "domino"}, "Domino"),
        ("dflash_full", {"projector_type": "other"}, "other"),
        ("dflash_full", {"is_causal": False, "causal_head": True}, "disagree"),
        ("dflash_full", {"is_neox_style": False}, "is_neox_style"),
        ("dflash_full", {"attention_mode": "mla"}, "attention_mode"),
        ("dflash_full", {"attention_value_scale": 0.7}, "attention_value_scale"),
        ("dflash_full", {"use_gemma_norm": True}, "use_gemma_norm"),
        ("dspark", {"dspark_bonus_anchor": True}, "dspark_bonus_anchor"),
        ("dspark", {"dflash_config": {"novelty": True}}, "novelty"),
        ("eagle3", {"eagle_config": {"layer_ids": [1, 2, 3]}}, "layer_ids"),
        ("eagle3", {"eagle_config": {IDS: [1, 2, 3]}, IDS: [1, 2, 4]}, "disagree"),
        ("eagle3", {"num_aux_hidden_states": 4}, "num_aux_hidden_states"),
        ("eagle3", {"parallel_drafting": True}, "parallel_drafting"),
        ("eagle1", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("dflash_sliding", {"sliding_window": None}, "sliding_window"),
        ("dflash_sliding", {"sliding_window": 2}, "sliding_window"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(name, keys, word, tmp_path):
    with refused(word):
        load_drafter(
            write(tmp_path, name, **keys), loaded.target(Recording.load(name).facts["target"])
        )


@pytest.mark.parametrize(
    ("name", "target", "words"),
    [
        ("eagle3", {"vocab_size": 70, "layers": 7}, ["vocabulary size", "67", "70"]),
        ("eagle31", {"layers": 3}, ["3 layers"]),
        ("dflash_full", {"layers": 6}, ["number of layers", "5", "6"]),
    ],
)
def test_a_drafter_for_another_target_is_refused(name, target, words, tmp_path):
    target = tiny_target(**target)
    with refused("another target", *words):
        load_drafter(write(tmp_path, name), target)


def test_a_drafter_for_a_wider_target_is_refused(tmp_path):
    with refused("another target", "hidden size", "48"):
        load_drafter(write(tmp_path, "eagle3", target_hidden_size=48), loaded.target("llama"))


def test_a_drafter_is_not_a_target(tmp_path):
    for name in ("eagle1", "eagle3", "dflash_full"):
        with refused("drafter"):
            load_target(write(tmp_path, name))


def test_a_drafter_takes_the_targets_type_and_the_given_placement(tmp_path):
    target, asked = load_target(write(tmp_path, "llama"), dtype="bfloat16"), []
    folder = respell(tmp_path, "eagle3", midlayer)
    drafter, _ = load_drafter(folder, target, place=lambda path, shape: asked.append(path))
    assert {tensor.dtype.name for tensor in named_tensors(drafter).values()} == {"bfloat16"}
    assert "layers.0.hidden_norm.weight" in asked


def test_a_small_model_needs_the_targets_vocabulary_give_or_take_padding(tmp_path):
    small = tiny_target(vocab_size=1000, layers=1)
    save_target(small, tmp_path)
    for size in (1000, 1008):
        drafter, _ = load_drafter(tmp_path, tiny_target("qwen3", vocab_size=size))
        assert isinstance(drafter, ModelDrafter)
        assert_same_weights(drafter.model, small)
    with refused("another target", "vocabulary"):
        load_drafter(tmp_path, loaded.target("llama"))
