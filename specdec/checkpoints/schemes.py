"""What a config says of quantisation. Any scheme that is not read here is refused by its name."""

from typing import NamedTuple

from specdec.families.keys.json_config import JsonConfig

_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
"""ModelOpt's names."""
_FORMATS = {
    "float-quantized": ("float", 8, ("channel", "tensor", "block")),
    "naive-quantized": ("float", 8, ("channel", "tensor", "block")),
    "pack-quantized": ("int", 4, ("group", "channel")),
    "nvfp4-pack-quantized": ("float", 4, ("tensor_group",)),
    "mxfp4-pack-quantized": ("float", 4, ("group",)),
}
"""Those of compressed-tensors, each with its weights' type, bits and strategies."""


class Grains(NamedTuple):
    """What may share a scale. The tensors show all else, but not where a partial block begins."""

    blocks: tuple[tuple[int, ...], ...] = ()
    """Outputs × inputs, for FP8."""
    groups: tuple[int, ...] = ()
    """Inputs, for int4."""


def read_scheme(config: JsonConfig) -> Grains:
    stated = config.section("quantization_config")
    stated = JsonConfig(stated.values, f"{config.where}: quantization_config")
    if stated.values and "quant_method" not in stated and "quant_algo" not in stated:
        raise stated.error(f"quant_method is missing beside {', '.join(stated.values)}")
    usual = "modelopt" if "quant_algo" in stated else "fp8"
    match stated.choice("quant_method", usual, "fp8", "compressed-tensors", "modelopt", "mxfp4"):
        case "fp8":
            stated.choice("fmt", "e4m3")
            return Grains(blocks=(_block(stated, "weight_block_size"),))
        case "compressed-tensors":
            return _compressed_tensors(stated)
        case "modelopt":
            check_modelopt(stated)
    return Grains()


def check_modelopt(stated: JsonConfig) -> None:
    stated = stated.under(stated.section("quantization").values)
    stated.choice("quant_algo", *_ALGORITHMS, "MIXED_PRECISION")
    layers = stated.section("quantized_layers")
    for name in layers.values:
        layers.section(name).choice("quant_algo", *_ALGORITHMS)


def _compressed_tensors(stated: JsonConfig) -> Grains:
    if stated.values.get("transform_config"):
        raise stated.error("transform_config is not supported")
    stated.section("sparsity_config").choice("format", "dense")
    sections, blocks, groups = stated.section("config_groups"), [], []
    for section in map(sections.section, sections.values):
        if "weights" not in section:  # it quantises only activations
            continue
        form = (section if "format" in section else stated).choice("format", *_FORMATS)
        (kind, bits, strategies), weights = _FORMATS[form], section.section("weights")
        weights = JsonConfig(weights.values, f"{weights.where}: in the format {form}")
        for key, value in {"type": kind, "num_bits": bits, "symmetric": True}.items():
            weights.choice(key, value)
        weights.choice("actorder", False, "weight", "static")  # the others permute the columns
        match weights.choice("strategy", *strategies):
            case "block":
                blocks.append(_block(weights, "block_structure"))
            case "group":
                groups.append(weights.size("group_size"))
    return Grains(tuple(blocks), tuple(groups))


def _block(stated: JsonConfig, key: str) -> tuple[int, ...]:
    block = stated.counts(key, (128, 128))
    if len(block) != 2 or 0 in block:
        raise stated.error(f"{key} must be two positive integers, not {list(block)}")
    return block
