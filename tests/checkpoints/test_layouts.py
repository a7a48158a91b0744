"""One model, stored in other ways: inside a multimodal one, with stacked experts, or in int4."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec.checkpoints import check_configs, load_mtp, load_target
from specdec.checkpoints.weights import named_tensors, on_host
from specdec.testing import tiny_target
from tests.checkpoints.helpers import ABSENT, assert_same_weights, refused, shard, write
from tests.parity import loaded
from tests.parity.recordings import Recording, untidy, write_checkpoint

pytestmark = pytest.mark.filterwarnings("error")

KIMI = Recording.load("kimi_k25")
EXPERTS = "model.layers.1.mlp.experts"
MATRIX = f"language_model.{EXPERTS}.5.up_proj.weight"


def split(path, shape):
    """Cuts each expert along the axis that the other fused matrix shares."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), "tp")
    return jax.NamedSharding(mesh, jax.P(None, "tp")) if ".experts." in path else None


@pytest.mark.parametrize(
    ("prefix", "head", "layers"),
    [
        ("model.language_model.", "lm_head.", "layers."),
        ("model.", "lm_head.", "layers."),
        ("language_model.model.", "language_model.lm_head.", "blocks."),
    ],
)
def test_a_text_model_is_found_under_each_of_its_names(prefix, head, layers, tmp_path):
    def moved(name):
        name = name.replace("model.layers.", f"model.{layers}")
        return name.replace("language_model.model.", prefix).replace(
            "language_model.lm_head.", head
        )

    stored = {moved(name): x for name, x in KIMI.tensors().items()}
    model = load_target(write_checkpoint(tmp_path, KIMI.config, stored))
    assert_same_weights(model, loaded.target("kimi_k25"))


def test_the_shards_of_other_media_may_be_absent(tmp_path):
    shard(tmp_path, "kimi_k25", lambda name: f"{'language_model' in name}.safetensors")
    (tmp_path / "False.safetensors").unlink()
    assert_same_weights(load_target(tmp_path), loaded.target("kimi_k25"))


def test_both_levels_of_a_wrappers_config_count(tmp_path):
    headless = {"language_model.lm_head.weight": ABSENT}
    write(tmp_path, "kimi_k25", headless, eos_token_id=9, tie_word_embeddings=True)
    config = load_target(tmp_path).config
    assert (config.eos_ids, config.tied) == ((9, 2), True)
    for changes, word in [
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"text_config": ABSENT}, "text_config"),
        ({"text_config": KIMI.config["text_config"] | {"model_type": "llama"}}, "llama"),
    ]:
        with refused(word):
            check_configs(write(tmp_path, "kimi_k25", **changes))


@pytest.mark.parametrize("stated", ["kimi_k2", "kimi_k25"])
def test_a_tiny_kimi_is_a_deepseek_with_one_group(stated):
    config = tiny_target(stated).config
    assert (config.family, config.layers[-1].mlp.groups) == ("deepseek_v3", 1)


@pytest.mark.parametrize("stated", ["qwen4_exp", "llava"])
def test_any_other_type_is_refused_by_name_before_its_weights_are_read(stated, tmp_path):
    (write(tmp_path, "kimi_k25", model_type=stated) / "model.safetensors").unlink()
    with refused(stated, "Target", "docs/targets.md"):
        load_target(tmp_path)


@pytest.mark.parametrize("name", ["mistral", "qwen3_moe", "glm4_moe", "kimi_k25", "gemma4"])
def test_a_missing_extra_or_misshapen_tensor_is_named_as_it_is_stored(name, tmp_path):
    stored = max(key for key in Recording.load(name).shapes if ".layers.1.mlp." in key)
    for key, value in [
        (stored, ABSENT),
        (stored, np.ones(3, "f")),
        (f"{stored}2", np.ones(3, "f")),
    ]:
        with refused(key):
            load_target(write(tmp_path, name, {key: value}))


def stacked(name, experts):
    """The changes that stack one layer's experts."""
    stored = Recording.load(name).tensors()
    gate, up, down = (
        np.stack([stored[f"{experts}.{index}.{part}_proj.weight"] for index in range(8)])
        for part in ("gate", "up", "down")
    )
    single = {key: ABSENT for key in stored if key.startswith(experts)}
    return single | {f"{experts}.gate_up_proj": np.hstack([gate, up]), f"{experts}.down_proj": down}


@pytest.mark.parametrize("place", [None, split])
def test_each_layers_experts_may_be_stacked(place, tmp_path):
    target, mtp = loaded.pair("glm4_moe")
    for experts in (EXPERTS, "model.layers.2.mlp.experts"):
        write(tmp_path, "glm4_moe", stacked("glm4_moe", experts))
        assert_same_weights(load_target(tmp_path, place=place), target)
        assert_same_weights(load_mtp(tmp_path, target, place=place)[0], mtp)


def test_a_wrong_stack_is_named(tmp_path):
    for name, value in [
        (f"{EXPERTS}.gate_up_proj", ABSENT),
        (f"{EXPERTS}.gate_up_proj", np.ones((8, 32, 24), "f")),
        (f"{EXPERTS}.0.up_proj.weight", np.ones((12, 32), "f")),
    ]:
        with refused(name):
            load_target(write(tmp_path, "qwen3_moe", stacked("qwen3_moe", EXPERTS) | {name: value}))


def test_stacked_fp8_has_scales_for_each_expert(tmp_path):
    changes, name = stacked("qwen3_moe", EXPERTS), f"{EXPERTS}.gate_up_proj"
    values, scales = (20 * changes[name]).astype(jnp.float8_e4m3fn), untidy("s", (8, 3, 2))
    changes |= {name: values, f"{name}_scale_inv": scales}
    fp8 = {"quant_method": "fp8", "weight_block_size": [8, 16]}
    model = load_target(write(tmp_path, "qwen3_moe", changes, quantization_config=fp8))
    expected = values.astype("f") * np.kron(scales, np.ones((1, 8, 16), "f"))
    np.testing.assert_array_equal(
        on_host(model.layers[1].mlp.experts.up_proj[...]), expected[:, 12:]
    )


def int4(form="pack-quantized", **changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def test_int4_is_unpacked_and_scaled_group_by_group(tmp_path):
    values, scales = np.random.RandomState(0).randint(-8, 8, (12, 32)), untidy("s", (12, 2))
    packed = ((values + 8).reshape(12, 4, 8) << 4 * np.arange(8)).sum(axis=-1).astype(np.int32)
    stored = {MATRIX: ABSENT, f"{MATRIX}_packed": packed, f"{MATRIX}_scale": scales}
    stored[f"{MATRIX}_shape"] = np.array([12, 32], np.int32)
    write(tmp_path, "kimi_k25", stored, quantization_config=int4())
    found = named_tensors(load_target(tmp_path, place=split))[MATRIX.partition(".model.")[2]]
    np.testing.assert_array_equal(found, values.astype("f") * scales.repeat(16, axis=1))
    for name, value in [(f"{MATRIX}_scale", ABSENT), (f"{MATRIX}_zero_point", packed)]:
        with refused(name):
            load_target(
                write(tmp_path, "kimi_k25", stored | {name: value}, quantization_config=int4())
            )


@pytest.mark.parametrize(
    ("key", "value"),
    [("form", "int-quantized"), ("num_bits", 8), ("symmetric", False), ("actorder", "group")],
)
def test_other_compressed_tensors_are_refused(key, value, tmp_path):
    with refused(key):
        check_configs(write(tmp_path, "kimi_k25", quantization_config=int4(**{key: value})))
