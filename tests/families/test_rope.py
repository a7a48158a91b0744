"""RoPE's spellings. The canonical form of each kind is held to transformers by tests/parity."""

import json

import pytest

from specdec.checkpoints import load_target, save_target
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.rope import read as read_rope
from specdec.families.registry import read_layers
from specdec.layers.config import RopeConfig
from tests.checkpoints.helpers import refused, write
from tests.parity.recordings import Recording

THETA = {"rope_theta": 500_000.0}
STRETCH = {"factor": 8.0, "original_max_position_embeddings": 32}
KINDS = {
    "default": ({}, RopeConfig(theta=5e5)),
    "llama3": (
        STRETCH | {"low_freq_factor": 2.0, "high_freq_factor": 5.0},
        RopeConfig(
            theta=5e5,
            kind="llama3",
            factor=8,
            original_length=32,
            low_freq_factor=2,
            high_freq_factor=5,
        ),
    ),
    "yarn": (
        STRETCH | {"beta_fast": 8, "attention_factor": 1.25, "truncate": False},
        RopeConfig(
            theta=5e5,
            kind="yarn",
            factor=8,
            original_length=32,
            beta_fast=8,
            truncate=False,
            amplitude=1.25,
        ),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_spelling_gives_the_same_rotation(kind):
    options, expected = KINDS[kind]
    old, new = options | {"type": kind}, options | {"rope_type": kind}
    for config in [
        THETA | {"rope_scaling": old},
        THETA | {"rope_scaling": new},
        THETA | {"rope_scaling": old | new},
        THETA | {"rope_parameters": new},
        {"rope_parameters": new | THETA},
        {"rope_parameters": new | THETA, "rope_scaling": None, "rope_theta": None},
        THETA | {"rope_parameters": new | THETA, "rope_scaling": old},
    ]:
        assert read_rope(JsonConfig(config))[0] == expected, config


def test_no_scaling_means_the_default():
    assert read_rope(JsonConfig(THETA | {"rope_scaling": None}))[0] == RopeConfig(theta=5e5)
    assert read_rope(JsonConfig({})) == (RopeConfig(theta=1e4), 1)
    switched_off = {"rope_type": "default", "mscale_all_dim": 1.0} | STRETCH
    assert read_rope(JsonConfig({"rope_parameters": switched_off})) == (RopeConfig(), 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unknown_key", ["rope_parameters", "rope_scaling"])
def test_an_export_serves_readers_of_either_spelling(kind, unknown_key, tmp_path):
    options, expected = KINDS[kind]
    folder = write(tmp_path, "llama3", **THETA, rope_scaling=options | {"type": kind})
    saved = json.loads(
        (save_target(load_target(folder), tmp_path / "a") / "config.json").read_text()
    )
    assert read_rope(JsonConfig(saved | {unknown_key: None}))[0] == expected


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"rope_scaling": {"type": "longrope"}}, ["longrope"]),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, ["linear"]),
        ({"rope_scaling": {"factor": 2}}, ["factor", "rope_type"]),
        ({"rope_scaling": {"type": "yarn"}}, ["factor is missing"]),
        ({"rope_scaling": {"type": "yarn", "llama_4_beta": 1} | STRETCH}, ["llama_4_beta"]),
        ({"rope_scaling": {"type": "yarn", "rope_type": "llama3"}}, ["yarn", "llama3"]),
        ({"rope_theta": 1e4, "rope_parameters": THETA}, ["rope_theta", "10000", "500000"]),
        ({"rope_parameters": {"full_attention": THETA}}, ["full_attention"]),
        ({"rope_theta": 0}, ["rope_theta"]),
    ],
)
def test_unknown_and_conflicting_values_are_reported(config, words):
    with refused(*words):
        read_rope(JsonConfig(config))


def test_attn_factor_scales_yarns_amplitude():
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "finetuned": True}
    rope, _ = read_rope(JsonConfig({"rope_scaling": yarn | {"attn_factor": 0.878248856}}))
    assert rope.amplitude == pytest.approx(1)


def test_yarn_corrects_the_softmax_scale_of_mla():
    widths = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    yarn = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    config = Recording.load("deepseek_v3").config | widths | {"rope_scaling": yarn}
    for family in ("deepseek_v2", "deepseek_v3"):
        attention = read_layers(JsonConfig(config), family)[0].attention
        assert attention.scale == pytest.approx(0.13523, abs=1e-5)
        assert attention.rope.amplitude == 1
