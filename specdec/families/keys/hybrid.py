"""Qwen's hybrids: Gated DeltaNet in most layers, and gated attention in the rest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specdec.families.keys import gqa, layers, qwen_experts
from specdec.families.keys.gqa import FULL
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers
from specdec.layers.config import DeltaNetConfig, GQAConfig, MLPConfig, MoEConfig

LINEAR = "linear_attention"
_SIZES = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv": "linear_conv_kernel_dim",
}
KEYS = {
    *gqa.KEYS,
    *_SIZES.values(),
    *("full_attention_interval", "attn_output_gate", "output_gate_type", "mlp_only_layers"),
    "mtp_use_dedicated_embeddings",
}
DEFAULTS = {"max_position_embeddings": 32768, "head_dim": 256, "linear_conv_kernel_dim": 4}


def read(
    config: JsonConfig, mlps: Sequence[MLPConfig | MoEConfig], *, grouped: bool = False
) -> Layers:
    config.choice("mtp_use_dedicated_embeddings", False)
    kinds, full = _read_kinds(config), _read_attention(config)
    mixers = [full if kind == FULL else _read_deltanet(config, grouped) for kind in kinds]
    return tuple(replace(one, centred_norms=True) for one in layers.stack(config, mixers, mlps))


def _read_kinds(config: JsonConfig) -> Sequence[str]:
    depth, step = config.size("num_hidden_layers"), config.size("full_attention_interval", 4)
    pattern = [LINEAR if (layer + 1) % step else FULL for layer in range(depth)]
    stated = config if "layer_types" in config else config.under({"layer_types": pattern})
    if FULL not in (kinds := stated.per_layer("layer_types", depth, LINEAR, FULL)):
        raise config.error(f"layer_types, or full_attention_interval, must give a {FULL} layer")
    return kinds


def _read_attention(config: JsonConfig) -> GQAConfig:
    config.choice("attn_output_gate", True)
    config.choice("use_sliding_window", False)
    # In text, an image's three axes all count the same positions.
    ropes = {
        name: {k: x for k, x in config.section(name).values.items() if not k.startswith("mrope_")}
        for name in ("rope_parameters", "rope_scaling")
    }
    one = config.under(ropes | {"num_hidden_layers": 1, "layer_types": [FULL]})
    return replace(gqa.read(one, qk_norm=True, rope_fraction=0.25)[0], gated=True)


def _read_deltanet(config: JsonConfig, grouped: bool) -> DeltaNetConfig:
    config.choice("output_gate_type", "swish", "silu")
    sizes = {field: config.size(key) for field, key in _SIZES.items()}
    if sizes["value_heads"] % sizes["key_heads"]:
        raise config.error(
            f"linear_num_key_heads {sizes['key_heads']} does not divide the "
            f"{sizes['value_heads']} value heads"
        )
    return DeltaNetConfig(**sizes, grouped=grouped)


def write(stack: Layers) -> dict[str, Any]:
    keys, kinds = qwen_experts.write(stack), []
    for mixer in (layer.attention for layer in stack):
        kinds.append(LINEAR if isinstance(mixer, DeltaNetConfig) else FULL)
        if isinstance(mixer, DeltaNetConfig):
            keys |= {key: getattr(mixer, field) for field, key in _SIZES.items()}
        else:
            keys["partial_rotary_factor"] = mixer.rope.fraction
    return keys | {"layer_types": kinds}
