"""What a target's config may say besides its sizes."""

import json

import pytest

from specdec.checkpoints import check_configs, load_drafter, load_target, save_target
from specdec.testing import tiny_target
from tests.checkpoints.helpers import ABSENT, assert_same_weights, refused, write
from tests.parity import loaded

pytestmark = pytest.mark.filterwarnings("error")


def folder_of(name, folder, **keys):
    if name != "gpt2":
        return write(folder, name, **keys)
    path = save_target(tiny_target("gpt2"), folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return folder


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "embedding_multiplier", 12),
        ("llama", "no_rope_layers", [1, 0, 1]),
        ("llama", "is_causal", False),
        ("llama", "sliding_window", 16),
        ("llama", "rope_interleave", True),
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 64}),
        ("qwen3", "quantization", {"bits": 4}),
        ("deepseek_v3", "sliding_window", 16),
        ("deepseek_v3", "mla_scale_q_lora", True),
        ("glm_moe_dsa", "swiglu_limit", 7.0),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "position_embedding_type", "alibi"),
        ("gpt2", "rope_theta", 10_000),
    ],
)
def test_a_key_that_switches_arithmetic_on_is_refused(name, key, value, tmp_path):
    folder = folder_of(name, tmp_path, **{key: value})
    with refused(key):
        check_configs(folder)


@pytest.mark.parametrize("keys", [{"novelty": 3}, {"use_qk_norm": False}, {"logit_scale": 1.0}])
def test_any_other_unknown_key_loads_with_a_warning(keys, tmp_path):
    with pytest.warns(UserWarning, match=min(keys)):
        assert load_target(write(tmp_path, "qwen2", **keys)).config == loaded.target("qwen2").config


def test_a_drafters_unknown_key_is_reported_too(tmp_path):
    with pytest.warns(UserWarning, match="novelty"):
        load_drafter(write(tmp_path, "eagle3", novelty=True), loaded.target("llama"))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"_name_or_path": "x", "pretraining_tp": 1, "unsloth_fixed": True, "top_k": 50}),
        ("qwen2", {"use_mrope": False, "attention_dropout": 0.1, "novelty": None}),
        ("deepseek_v3", {"aux_loss_alpha": 0.001, "seq_aux": True, "ep_size": 1, "auto_map": {}}),
        ("glm_moe_dsa", {"moe_router_dtype": "float32", "qk_head_dim": 20, "head_dim": 64}),
        ("gpt2", {"n_ctx": 1024, "attn_pdrop": 0.1, "summary_first_dropout": 0.1}),
        ("gpt2", {"summary_type": "cls_index", "task_specific_params": {"x": 1}}),
    ],
)
def test_harmless_keys_pass_in_silence(name, keys, tmp_path):
    assert load_target(folder_of(name, tmp_path, **keys)).config.family == name


def test_kimi_k2_is_deepseek_v3(tmp_path):
    model = load_target(write(tmp_path, "deepseek_v3", model_type="kimi_k2"))
    assert model.config == loaded.target("deepseek_v3").config
    assert_same_weights(model, loaded.target("deepseek_v3"))


def test_modelopts_other_schemes_are_refused_wherever_it_is_stated(tmp_path):
    with refused("NVFP4_AWQ"):
        check_configs(write(tmp_path, "llama", quantization_config={"quant_algo": "NVFP4_AWQ"}))
    stated = json.dumps({"quantization": {"quant_algo": "INT8"}})
    (write(tmp_path, "llama") / "hf_quant_config.json").write_text(stated)
    with refused("hf_quant_config.json", "INT8"):
        check_configs(tmp_path)


@pytest.mark.parametrize(
    ("name", "epsilon"),
    [("glm4_moe_lite", 1e-5), ("glm_moe_dsa", 1e-5), ("deepseek_v3", 1e-6), ("deepseek_v32", 1e-6)],
)
def test_latent_norms_have_the_epsilon_that_their_makers_use(name, epsilon, tmp_path):
    model = load_target(write(tmp_path / "a", name, rms_norm_eps=1e-5, latent_norm_eps=ABSENT))
    assert {layer.attention.latent_eps for layer in model.config.layers} == {epsilon}
    assert load_target(save_target(model, tmp_path / "b")).config == model.config
