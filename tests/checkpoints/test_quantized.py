"""Quantised checkpoints: their libraries' logits, from weights that stay as small as the file."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import QuantizedMatrix
from specdec import Layout, dequantized, make_mesh, quantized
from specdec.checkpoints import check_configs, load_mtp, load_target, save_target
from specdec.checkpoints.quantized import Quantized, with_scales
from specdec.checkpoints.safetensor import read_safetensors, write_safetensors
from specdec.checkpoints.schemes import Grains
from specdec.checkpoints.tensors import read_tensors, whole
from specdec.errors import SpecdecError
from specdec.families.fingerprint import fingerprint
from specdec.families.keys.json_config import JsonConfig
from specdec.layers.quantization import matrices, schemes_in
from specdec.memory.dense import DenseView
from specdec.parallel.weights import shard_weights, weight_sharding
from tests.checkpoints.helpers import ABSENT, assert_same_weights, changed, refused, write
from tests.helpers import slow_unless
from tests.parity import loaded
from tests.parity.recordings import FIXTURES, Recording, write_checkpoint

E4M3 = jnp.float8_e4m3fn
HELD = {
    "fp8_block": ["fp8_block"],
    "ct_fp8_tensor": ["fp8"],
    "ct_fp8_channel": ["fp8"],
    "ct_fp8_block": ["fp8_block"],
    "ct_int4": ["int4"],
    "ct_nvfp4": ["nvfp4"],
    "ct_mixed": ["fp8", "mxfp4", "nvfp4"],
    "modelopt_nvfp4": ["nvfp4"],
    "modelopt_mixed": ["fp8", "nvfp4"],
    "mxfp4": ["mxfp4"],
}
OUT = "model.layers.0.self_attn.o_proj.weight"


def checkpoint(folder, name, changes=()):
    recording = Recording.load(f"quantized/{name}")
    stored = read_safetensors(FIXTURES / f"{recording.name}.safetensors", lambda name: False)
    with (recording.write(folder) / "model.safetensors").open("wb") as file:
        write_safetensors(file, changed(recording.tensors() | stored, dict(changes)))
    return folder


@partial(jax.jit, static_argnums=2)
def logits(model, tokens, layout=None):
    view = DenseView.over(tokens.shape[1]).replace(layout=layout or Layout())
    return model.logits(model(tokens, view, model.empty_caches())[0].hidden)


def assert_recorded_logits(model, name, layout=None):
    arrays = Recording.load(f"quantized/{name}").arrays
    found = logits(model, arrays["inputs"][None], layout)
    np.testing.assert_allclose(found[0], arrays["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", slow_unless(["modelopt_mixed", "mxfp4"], HELD))
def test_logits_are_the_librarys_and_nothing_is_widened_to_load(name, tmp_path, monkeypatch):
    monkeypatch.delattr(Quantized, "__getitem__")
    model = load_target(checkpoint(tmp_path, name))
    assert schemes_in(model) == HELD[name]
    assert_recorded_logits(model, name)


@pytest.mark.parametrize("name", [name for name in HELD if name != "mxfp4"])
def test_the_host_widens_as_the_library_does(name, tmp_path):
    """As it must for an embedding, a router, or experts in several formats."""
    config = Recording.load(f"quantized/{name}").config
    tensors = read_tensors(checkpoint(tmp_path / "small", name), JsonConfig(config))
    plain = changed(config, {"quantization_config": ABSENT})
    write_checkpoint(tmp_path, plain, {key: np.array(whole(x)) for key, x in tensors.items()})
    assert_recorded_logits(load_target(tmp_path), name)


@pytest.mark.parametrize("name", slow_unless(["mxfp4"], ["mxfp4", "fp8_block"]))
def test_scales_stay_exact_when_ranks_cut_a_group(name, tmp_path):
    layout, folder = Layout(mesh=make_mesh(tp=4)), checkpoint(tmp_path, name)
    alone, model = load_target(folder), load_target(folder, place=partial(weight_sharding, layout))
    down, uncut = (x.layers[0].mlp.experts.down_proj[...] for x in (model, alone))
    assert down.group < uncut.group
    assert 4 * down.codes.addressable_shards[0].data.size == down.codes.size
    assert_same_weights(model, alone)
    assert_recorded_logits(model, name, layout)
    moved = shard_weights(alone, layout).layers[0].mlp.experts.down_proj[...]
    jax.tree.map(np.testing.assert_array_equal, moved, down)


@pytest.mark.parametrize(
    ("dtype", "stored"),
    slow_unless(
        [("bfloat16", "f1d14bc1af1dc215")],
        [
            ("bfloat16", "f1d14bc1af1dc215"),
            ("float16", "31b494ccdb54b124"),
            ("float32", "32bca4efcf339fc6"),
        ],
    ),
)
def test_the_fingerprint_is_that_of_format_1_which_widened_fp8(dtype, stored, tmp_path):
    assert fingerprint(load_target(checkpoint(tmp_path, "fp8_block"), dtype=dtype)) == stored


def spelled(form, *shape):
    """A matrix's tensors at any size. They take no memory."""
    *stack, outputs, inputs = shape
    rows, blocks = (*stack, outputs), (*stack, -(-outputs // 128), inputs // 128)
    parts = {
        "fp8 block": {"": (shape, E4M3), "_scale_inv": (blocks, "f")},
        "fp8 channel": {"": (shape, E4M3), "_scale": ((*rows, 1), jnp.bfloat16)},
        "fp8 tensor": {"": (shape, E4M3), "_scale": ((), "f")},
        "int4": {"_packed": ((*rows, inputs // 8), "i"), "_scale": ((*rows, inputs // 32), "e")},
        "mxfp4": {
            "_blocks": ((*rows, inputs // 32, 16), "B"),
            "_scales": ((*rows, inputs // 32), "B"),
        },
        "nvfp4": {
            "": ((*rows, inputs // 2), "B"),
            "_scale": ((*rows, inputs // 16), E4M3),
            "_scale_2": ((), "f"),
        },
    }
    return {f"weight{name}": np.zeros(*part) for name, part in parts[form].items()}


@pytest.mark.parametrize(
    ("form", "shape", "ranks"),
    [
        ("fp8 block", (4096, 12288), 8),  # Qwen3-8B
        ("fp8 block", (2048, 768), 4),  # an expert of Qwen3-30B-A3B, with its blocks cut
        ("fp8 channel", (151_552, 5120), 1),  # GLM-4.5's head
        ("fp8 tensor", (8192, 28672), 8),  # Llama-3.1-70B
        ("int4", (7168, 2048), 8),  # Kimi K2.5
        ("mxfp4", (32, 2880, 2880), 1),  # gpt-oss-20b
        ("mxfp4", (32, 2880, 2880), 4),  # with its groups cut
        ("nvfp4", (6144, 2048), 8),  # GLM-5.2
    ],
    ids=str,
)
def test_the_device_holds_about_the_files_bytes(form, shape, ranks):
    stored = spelled(form, *shape)
    (tensor,) = with_scales(stored, Grains(((128, 128),), (32,))).values()

    def held(codes, scales, output_scales):
        known = tensor.element, codes, scales, tensor.group, None, output_scales
        return QuantizedMatrix.from_codes(*known).cut(ranks)

    parts = tensor.codes, tensor.scales, tensor.output_scales
    shapes = (None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in parts)
    matrix = jax.eval_shape(held, *shapes)
    assert matrix.shape == shape
    assert 1 <= matrix.nbytes / sum(x.nbytes for x in stored.values()) < 1.1


def test_an_mtp_layer_stays_quantised_and_borrows_a_quantised_head(tmp_path):
    stored, changes = Recording.load("deepseek_v3").tensors(), {}
    (projection,) = (name for name in stored if "eh_proj" in name)
    copy = projection.replace("eh_proj", "shared_head.head")
    for name, source in {
        projection: projection,
        "lm_head.weight": "lm_head.weight",
        copy: "lm_head.weight",
    }.items():
        changes |= {name: (8 * stored[source]).astype(E4M3), f"{name}_scale": np.array(1 / 8, "f")}
    target = load_target(write(tmp_path, "deepseek_v3", changes))
    mtp, notes = load_mtp(tmp_path, target)
    assert "borrows the target's head" in notes
    assert schemes_in(mtp) == schemes_in(target) == ["fp8"]


def test_quantize_rounds_as_it_loads_and_saving_widens(tmp_path):
    model = load_target(write(tmp_path, "llama3"), quantize="int4")
    assert all(isinstance(x[...], QuantizedMatrix) for x in matrices(model).values())
    assert_same_weights(model, quantized(loaded.target("llama3"), "int4"))
    assert_same_weights(load_target(save_target(model, tmp_path / "saved")), dequantized(model))
    with pytest.raises(SpecdecError, match=r"quantize must be .* got 'awq'"):
        load_target("never/fetched", quantize="awq")


@pytest.mark.parametrize(
    ("name", "part", "value"),
    [
        ("modelopt_nvfp4", "_scale_2", ABSENT),
        ("modelopt_nvfp4", "_scale_2", np.ones(2, "f")),
        ("modelopt_nvfp4", "_scale", np.ones((32, 2), E4M3)),
        ("ct_nvfp4", "_global_scale", ABSENT),
        ("ct_nvfp4", "_scale", np.ones((32, 4), "f")),
        ("ct_int4", "_scale", np.ones((32, 2), "f")),
        ("ct_int4", "_g_idx", np.arange(64, dtype=np.int32)),
        ("ct_fp8_channel", "_scale", np.ones((1, 64), "f")),
    ],
)
def test_a_wrong_scale_is_named(name, part, value, tmp_path):
    with refused(OUT + part):
        load_target(checkpoint(tmp_path, name, {OUT + part: value}))


def test_8_bit_floats_are_never_taken_without_a_scale(tmp_path):
    changes = {OUT: np.ones((32, 64), jnp.float8_e5m2), f"{OUT}_scale_inv": ABSENT}
    with refused(OUT, "float8_e5m2"):
        load_target(checkpoint(tmp_path, "fp8_block", changes))


@pytest.mark.parametrize(
    ("stated", "word"),
    [
        *(({"quant_method": name}, name) for name in ("gptq", "bitsandbytes", "quark")),
        ({"load_in_4bit": True}, "load_in_4bit"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}},
            "INT8",
        ),
        (
            {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24"}},
            "sparse-24",
        ),
    ],
)
def test_other_schemes_are_refused_from_the_config_alone(stated, word, tmp_path):
    config = Recording.load("llama").config | {"quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with refused(word):
        check_configs(tmp_path)
