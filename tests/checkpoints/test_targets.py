"""Loading targets: types, shards, FP8, placement, and every way for a checkpoint to be wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec.checkpoints import has_mtp, load_target, save_target, tensors
from specdec.checkpoints.quantized import Quantized
from specdec.checkpoints.weights import named_tensors
from tests.checkpoints.helpers import (
    ABSENT,
    assert_same_weights,
    no_compilation,
    refused,
    shard,
    write,
)
from tests.parity import loaded
from tests.parity.recordings import TARGETS, Recording, untidy, write_checkpoint

DOWN = "model.layers.1.mlp.down_proj.weight"
EXPERT = "model.layers.1.mlp.experts.5.up_proj.weight"


def test_loading_compiles_nothing(tmp_path):
    jax.clear_caches()
    with no_compilation():
        load_target(write(tmp_path, "deepseek_v3"), dtype="bfloat16")
    with pytest.raises(AssertionError), no_compilation():
        jax.jit(lambda x: x + 1)(1)


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("wanted", ["float32", jnp.bfloat16, np.float16])
def test_any_stored_type_loads_as_any_other(stored, wanted, tmp_path):
    values = {k: x.astype(jnp.dtype(stored)) for k, x in Recording.load("llama3").tensors().items()}
    model = load_target(write(tmp_path, "llama3", values), dtype=wanted)
    weight = np.asarray(model.layers[1].mlp.down_proj.weight[...])
    np.testing.assert_array_equal(weight, values[DOWN].astype(wanted), strict=True)


@pytest.mark.parametrize(
    ("backend", "stored", "chosen"),
    [
        ("cpu", "bfloat16", "float32"),
        ("gpu", "float32", "bfloat16"),
        ("gpu", "float16", "float16"),
    ],
)
def test_the_default_type_suits_the_device(backend, stored, chosen, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    values = {k: x.astype(jnp.dtype(stored)) for k, x in Recording.load("llama3").tensors().items()}
    assert load_target(write(tmp_path, "llama3", values)).dtype == chosen


def test_an_unusable_type_is_refused(tmp_path):
    with refused("dtype", "int8"):
        load_target(write(tmp_path, "llama3"), dtype="int8")


def test_shards_load_as_one_file_and_a_missing_one_is_named(tmp_path):
    folder = shard(tmp_path, "deepseek_v3", lambda name: f"part-{len(name) % 3}.safetensors")
    assert_same_weights(load_target(folder, dtype="float32"), loaded.target("deepseek_v3"))
    (folder / "part-1.safetensors").unlink()
    with refused("part-1.safetensors"):
        load_target(folder)


def quantized(name, block):
    """An FP8 tensor with its scales, and what the two stand for."""
    shape = Recording.load("deepseek_v3").shapes[name]
    values = (20 * untidy(name, shape)).astype(jnp.float8_e4m3fn)
    scales = np.abs(untidy("scales", [-(-n // b) for n, b in zip(shape, block, strict=True)]))
    spread = np.kron(scales, np.ones(block, np.float32))[: shape[0], : shape[1]]
    return {name: values, f"{name}_scale_inv": scales}, values.astype(np.float32) * spread


FP8 = {"quant_method": "fp8", "weight_block_size": [5, 12]}  # neither divides the matrix


def test_fp8_is_scaled_block_by_block(tmp_path):
    stored, expected = quantized(EXPERT, (5, 12))
    folder = write(tmp_path, "deepseek_v3", stored, quantization_config=FP8)
    model = load_target(folder, dtype="float32")
    np.testing.assert_array_equal(named_tensors(model)[EXPERT.removeprefix("model.")], expected)


def test_fp8_needs_a_scale_of_the_right_shape(tmp_path):
    stored, _ = quantized(EXPERT, (5, 12))
    with refused(f"{EXPERT}_scale_inv", "missing"):
        load_target(write(tmp_path, "deepseek_v3", {EXPERT: stored[EXPERT]}))
    with refused(f"{EXPERT}_scale_inv", "(128, 128)"):
        load_target(write(tmp_path, "deepseek_v3", stored))


def test_place_sees_every_weight_and_decides_where_it_goes(tmp_path):
    mesh, asked = jax.sharding.Mesh(np.array(jax.devices()[:2]), "tp"), {}
    split = jax.NamedSharding(mesh, jax.P(None, "tp"))

    def place(path, shape):
        asked[path] = shape
        return split if path.endswith(("up_proj", "o_proj.weight")) else None

    model = load_target(write(tmp_path, "deepseek_v3"), dtype="float32", place=place)
    assert_same_weights(model, loaded.target("deepseek_v3"))
    assert len(asked) == len(jax.tree.leaves(model))
    assert asked["layers.1.mlp.experts.up_proj"] == (8, 12, 32)
    assert model.layers[1].mlp.experts.up_proj.get_value().sharding == split
    assert model.norm.weight.get_value().sharding != split


def test_a_sharded_weight_is_read_slice_by_slice(tmp_path, monkeypatch):
    stored, expected = quantized(EXPERT, (5, 12))
    folder = write(tmp_path, "deepseek_v3", stored, quantization_config=FP8)
    split = jax.NamedSharding(
        jax.sharding.Mesh(np.array(jax.devices()[:4]), "tp"), jax.P(None, "tp")
    )
    read, shapes = Quantized.__getitem__, []

    def spy(self, index):
        shapes.append((values := read(self, index)).shape)
        return values

    monkeypatch.setattr(Quantized, "__getitem__", spy)
    model = load_target(
        folder, dtype="float32", place=lambda _, shape: split if shape[2:] else None
    )
    assert shapes == [(3, 32)] * 4
    np.testing.assert_array_equal(named_tensors(model)[EXPERT.removeprefix("model.")], expected)


def test_weights_do_not_change_with_their_file(tmp_path):
    model = load_target(write(tmp_path, "llama3"), dtype="float32")
    np.memmap(tmp_path / "model.safetensors", np.uint8, "r+")[:] = 0
    assert_same_weights(model, loaded.target("llama3"))


def test_every_eos_id_is_kept(tmp_path):
    folder = write(tmp_path, "llama3", eos_token_id=[2, 9])
    (folder / "generation_config.json").write_text('{"eos_token_id": [9, 0, 5]}')
    assert load_target(folder).config.eos_ids == (2, 9, 0, 5)


def test_a_stored_head_overrules_the_tie_flag_only_if_it_differs(tmp_path):
    embedding = Recording.load("llama3").tensors()["model.embed_tokens.weight"]
    assert load_target(write(tmp_path, "llama3", {"lm_head.weight": embedding})).config.tied
    model = load_target(write(tmp_path, "llama3", {"lm_head.weight": -embedding}), dtype="float32")
    np.testing.assert_array_equal(model.head, -embedding)


def test_qwen_windows_begin_at_max_window_layers(tmp_path):
    keys = {"sliding_window": 5, "max_window_layers": 2}
    for enabled, expected in [(True, [None, None, 5]), (False, [None] * 3)]:
        model = load_target(write(tmp_path, "qwen2", use_sliding_window=enabled, **keys))
        assert [layer.attention.window for layer in model.config.layers] == expected


def test_each_missing_tensor_is_named(tmp_path):
    recording = Recording.load("deepseek_v3")
    config = recording.config | {"num_hidden_layers": 2}
    stored = {k: x for k, x in recording.tensors().items() if ".layers.3." not in k}
    needed = [k for k in stored if ".layers.2." not in k]
    for name in (k for k in needed if ".experts." not in k or ".experts.7." in k):
        with refused(f"missing tensor {name}"):
            load_target(
                write_checkpoint(tmp_path, config, {k: stored[k] for k in needed if k != name})
            )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.extra_norm.weight": np.ones(32, "f")}, ["unknown", "model.extra_norm.weight"]),
        ({DOWN: np.ones((44, 32), "f")}, [DOWN, "(44, 32)", "(32, 44)"]),
        ({DOWN: np.ones((32, 44), "i")}, [DOWN, "int32"]),
        ({DOWN: np.ones((32, 44), "b")}, [DOWN, "int8"]),
        ({f"{DOWN}_scale_inv": np.ones((1, 1), "f")}, ["unknown", f"{DOWN}_scale_inv"]),
    ],
)
def test_a_wrong_tensor_is_named(changes, words, tmp_path):
    with refused(*words):
        load_target(write(tmp_path, "llama3", changes))


@pytest.mark.parametrize(
    ("changes", "depth", "unused"),
    [
        ({"num_hidden_layers": 2}, 2, "model.layers.2."),
        ({"tensors": {"v_head.summary.weight": np.ones((1, 32), "f")}}, 3, "v_head"),
    ],
)
def test_what_lies_outside_the_model_is_skipped_with_a_warning(changes, depth, unused, tmp_path):
    with pytest.warns(UserWarning, match=unused):
        assert load_target(write(tmp_path, "llama3", **changes)).config.depth == depth
    assert not has_mtp(tmp_path)


def test_tied_tensors_may_be_stored_as_the_head_alone(tmp_path):
    embedding = Recording.load("llama3").tensors()["model.embed_tokens.weight"]
    moved = {"model.embed_tokens.weight": ABSENT, "lm_head.weight": embedding}
    assert_same_weights(load_target(write(tmp_path, "llama3", moved)), loaded.target("llama3"))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama3", "model_type", "mamba"),
        ("llama3", "model_type", ABSENT),
        ("llama3", "hidden_act", "gelu"),
        ("llama3", "hidden_size", "32"),
        ("llama3", "vocab_size", ABSENT),
        ("llama3", "num_hidden_layers", 0),
        ("llama3", "num_key_value_heads", 3),
        ("llama3", "partial_rotary_factor", 0.5),
        ("llama3", "rope_interleaved", True),
        ("llama3", "rms_norm_eps", float("nan")),
        ("llama3", "eos_token_id", ["</s>"]),
        ("llama3", "layer_types", ["full_attention"]),
        ("llama3", "layer_types", ["linear_attention"] * 3),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "n_group", 3),
        ("deepseek_v3", "num_experts_per_tok", 5),
        ("deepseek_v2_greedy", "norm_topk_prob", True),
        ("qwen3_moe", "num_experts_per_tok", 9),
        ("glm4_moe", "partial_rotary_factor", 0.25),
        ("glm4_moe", "partial_rotary_factor", 2),
    ],
)
def test_an_unsupported_option_is_named(name, key, value, tmp_path):
    with refused("config.json", key):
        load_target(write(tmp_path, name, **{key: value}))


def test_other_quantisation_is_refused(tmp_path):
    with refused("awq"):
        load_target(write(tmp_path, "llama3", quantization_config={"quant_method": "awq"}))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [lambda x: None, lambda x: b"", lambda x: x[:-9], lambda x: b"[1]", lambda x: b"\xff" * 64],
    ids=["absent", "empty", "cut short", "a list", "noise"],
)
def test_a_damaged_file_is_named(file, damage, tmp_path):
    path = write(tmp_path, "llama3") / file
    data = damage(path.read_bytes())
    path.unlink() if data is None else path.write_bytes(data)
    with refused(file):
        load_target(tmp_path)


@pytest.mark.parametrize("name", TARGETS)
def test_a_saved_target_has_the_published_names_and_loads_again(name, tmp_path):
    model = loaded.target(name)
    again = load_target(save_target(model, tmp_path), dtype="float32")
    assert again.config == model.config
    assert_same_weights(again, model)
    mtp = f"model.layers.{model.config.depth}.", "mtp."
    published = {key for key in Recording.load(name).shapes if not key.startswith(mtp)}
    if "text_config" in Recording.load(name).config:  # its text model is saved alone
        text = (key for key in published if "language_" in key or key == "lm_head.weight")
        published = {key.replace("language_model.", "") for key in text}
    assert set(tensors.tensor_names(tmp_path)) == published
