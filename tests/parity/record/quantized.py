"""Records tiny quantised checkpoints, and transformers' logits once they are dequantised.

Each matrix is quantised and dequantised by the library whose format it is in.
"""

import json
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import compressed_tensors.quantization as ct
import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import decompress_module
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.parity.record import common
from tests.parity.recordings import FIXTURES, Recording, untidy, write_checkpoint

SIZES = {"vocab_size": common.VOCAB, "hidden_size": 32, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 128, "bos_token_id": 1, "eos_token_id": 2}
DEEPSEEK = SIZES | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 0,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "n_routed_experts": 3,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
GPT_OSS = SIZES | {
    "model_type": "gpt_oss",
    "num_hidden_layers": 1,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 96,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
    "layer_types": ["full_attention"],
    "swiglu_limit": 7.0,
}
MATRIX = r"(.*_proj(_with_mqa)?|lm_head)\.weight"
BLOCK = [8, 16]

# Each of these gives the config's section, the stored tensors, and the matrices they stand for.


def transformers_fp8(matrices):
    config = FineGrainedFP8Config(weight_block_size=BLOCK)
    quantizer, stored, widened = SimpleNamespace(quantization_config=config), {}, {}
    for name in matrices.keys() - {"lm_head.weight"}:  # It takes only whole blocks.
        parts = Fp8Quantize(quantizer)._quantize_one(name, matrices[name])
        stored |= parts
        widened[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
    return config.to_dict(), stored, widened


def compressed(*presets, **changes):
    """The matrices take the `presets` in turn, but a layer's routed experts all take the first."""

    def quantise(matrices):
        names = {str(index): name.removesuffix("weight") for index, name in enumerate(matrices)}
        model, targets = torch.nn.ModuleDict(), {preset: [] for preset in presets}
        for key, name in names.items():
            matrix = matrices[f"{name}weight"]
            model[key] = torch.nn.Linear(*matrix.shape[::-1], bias=False)
            model[key].weight.copy_(matrix)
            targets[presets[0 if ".experts." in name else int(key) % len(presets)]].append(key)
        groups = {preset: ct.preset_name_to_scheme(preset, x) for preset, x in targets.items()}
        for scheme in groups.values():
            scheme.weights = scheme.weights.model_copy(update=changes)
        ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups))
        for layer in model.values():
            calibrate(layer)

        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        parts = ((*key.split("."), x.clone()) for key, x in model.state_dict().items())
        stored = {names[key] + part: x for key, part, x in parts}
        with tempfile.TemporaryDirectory() as folder:
            compressor.update_config(folder)
            stated = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        widened = {f"{name}weight": in_float32(model[key]) for key, name in names.items()}
        return stated, stored, widened

    return quantise


def calibrate(layer):
    """Sets the scales from the weights' range."""
    settings, weight, whole = layer.quantization_scheme.weights, layer.weight, None
    for name, parameter in layer.named_parameters():
        if name.startswith("input"):
            parameter.fill_(0.3 * name.endswith("scale"))
    rows, columns = torch.atleast_2d(layer.weight_scale).shape
    if settings.strategy == "block":
        weight = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % BLOCK[0]))
    peaks = weight.reshape(rows, len(weight) // rows, columns, -1).abs().amax(dim=(1, 3))
    if settings.strategy == "tensor_group":
        whole = layer.weight_global_scale.copy_(generate_gparam(-peaks.max(), peaks.max()))
    scales, _ = calculate_qparams(-peaks, peaks, settings, whole)
    layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))


def in_float32(layer):
    """The library widens FP4 to bfloat16, so its last step is taken here, in float32."""

    settings, packed = layer.quantization_scheme.weights, getattr(layer, "weight_packed", None)
    decompress_module(layer)
    if (settings.type, settings.num_bits) != ("float", 4):
        return layer.weight.float()
    values = unpack_fp4_from_uint8(packed, *layer.weight.shape, dtype=torch.float32)
    whole = getattr(layer, "weight_global_scale", None)
    exact = ct.dequantize(values, layer.weight_scale.float(), args=settings, global_scale=whole)
    torch.testing.assert_close(exact, layer.weight.float(), rtol=2**-6, atol=0)
    return exact


def modelopt(algorithm):
    def quantise(matrices):
        stored, widened, layers = {}, {}, {}
        for name, matrix in matrices.items():
            layer = name.removesuffix(".weight")
            if algorithm == "MIXED_PRECISION" and "self_attn" in name:
                packed, scale = FP8QTensor.quantize(matrix)
                widened[name] = packed.dequantize(torch.float32, scale=scale)
                layers[layer] = {"quant_algo": "FP8"}
            else:
                packed, scale, whole = NVFP4QTensor.quantize(matrix, 16)
                scales = {"scale": scale, "double_scale": whole, "block_sizes": {-1: 16}}
                widened[name] = packed.dequantize(torch.float32, **scales)
                stored[f"{name}_scale_2"] = whole
                layers[layer] = {"quant_algo": "NVFP4", "group_size": 16}
            stored |= {name: packed._quantized_data, f"{name}_scale": scale}
            stored[f"{layer}.input_scale"] = torch.tensor(0.3)
        stated = {"quant_method": "modelopt", "quant_algo": algorithm}
        mixed = {} if algorithm == "NVFP4" else {"quantized_layers": layers}
        return stated | mixed, stored, widened

    return quantise


def mxfp4(matrices):
    """transformers quantises to it only on a GPU, so the codes and exponents are random."""
    stored, widened, rng = {}, {}, np.random.RandomState(0)
    for name, matrix in matrices.items():
        experts, inputs, outputs = matrix.shape
        shape = experts, outputs, inputs // 32
        blocks = torch.tensor(rng.randint(256, size=(*shape, 16), dtype=np.uint8))
        scales = torch.tensor(rng.randint(122, 127, shape, np.uint8))
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"quant_method": "mxfp4"}, stored, widened


CASES = {
    "fp8_block": transformers_fp8,
    "ct_fp8_tensor": compressed("FP8"),
    "ct_fp8_channel": compressed("FP8_DYNAMIC"),
    "ct_fp8_block": compressed("FP8_BLOCK", block_structure=BLOCK),
    "ct_int4": compressed("W4A16", group_size=16),
    "ct_nvfp4": compressed("NVFP4"),
    "ct_mixed": compressed("MXFP4A16", "FP8_DYNAMIC", "NVFP4A16"),
    "modelopt_nvfp4": modelopt("NVFP4"),
    "modelopt_mixed": modelopt("MIXED_PRECISION"),
    "mxfp4": mxfp4,
}


@torch.no_grad()
def record(name):
    sizes, chosen = (GPT_OSS, r".*experts\..*_proj") if name == "mxfp4" else (DEEPSEEK, MATRIX)
    _, shapes = common.saved_form(AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes)))
    plain = {key: untidy(key, shape, f"quantized/{name}") for key, shape in shapes.items()}
    matrices = {key: torch.tensor(plain.pop(key)) for key in shapes if re.fullmatch(chosen, key)}
    stated, stored, widened = CASES[name](matrices)

    with tempfile.TemporaryDirectory() as folder:
        weights = {key: x.contiguous().numpy() for key, x in (matrices | widened).items()}
        write_checkpoint(folder, sizes, plain | weights)
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float()
    inputs = common.prompt(12)
    logits = model(torch.tensor(inputs)[None], use_cache=False).logits[0].numpy()

    libraries = ["transformers", "compressed-tensors", "nvidia-modelopt"]
    facts = {"libraries": list(map(common.library, libraries))}
    rest = {key: shape for key, shape in shapes.items() if key not in widened}
    config = sizes | {"quantization_config": stated}
    Recording(f"quantized/{name}", config, rest, facts).save(inputs=inputs, logits=logits)
    stored = {key: tensor.contiguous() for key, tensor in stored.items()}
    save_file(stored, FIXTURES / f"quantized/{name}.safetensors")


if __name__ == "__main__":
    (FIXTURES / "quantized").mkdir(exist_ok=True)
    for name in sys.argv[1:] or CASES:
        record(name)
