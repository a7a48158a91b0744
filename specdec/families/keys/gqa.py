"""Grouped-query attention, and which layers have a sliding window."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from specdec.families.keys import rope
from specdec.families.keys.json_config import JsonConfig
from specdec.layers.config import GQAConfig

FULL, SLIDING = "full_attention", "sliding_attention"
KEYS = {
    *("num_key_value_heads", "head_dim", "attention_bias", "rope_interleaved", "is_neox_style"),
    *("layer_types", "use_sliding_window", "sliding_window", "max_window_layers"),
}


def read(
    config: JsonConfig,
    *,
    qk_norm: bool = False,
    qkv_bias: bool = False,
    rope_fraction: float | None = None,
) -> list[GQAConfig]:
    """Each layer's. `qkv_bias` puts biases on q, k and v alone, whatever `attention_bias` says."""
    config.choice("rope_interleaved", False)
    config.choice("is_neox_style", True)
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    if heads % kv_heads:
        raise config.error(f"num_key_value_heads {kv_heads} does not divide the {heads} heads")
    if head_dim % 2:
        raise config.error(f"head_dim must be even for RoPE, not {head_dim}")
    rotation = rope.read(config, fraction=rope_fraction)[0]
    if int(head_dim * rotation.fraction) not in range(2, head_dim + 1, 2):
        raise config.error(
            f"partial_rotary_factor {rotation.fraction} of head_dim {head_dim} is not a whole "
            "number of its pairs"
        )
    bias = config.flag("attention_bias") and not qkv_bias
    full = GQAConfig(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=rotation,
        qkv_bias=bias or qkv_bias,
        out_bias=bias,
        qk_norm=qk_norm,
    )
    return [dataclasses.replace(full, window=window) for window in _read_windows(config)]


def _read_windows(config: JsonConfig) -> list[int | None]:
    count = config.size("num_hidden_layers")
    if "layer_types" in config:
        kinds = config.per_layer("layer_types", count, FULL, SLIDING)
        sliding = [kind == SLIDING for kind in kinds]
        if any(sliding) and not config.flag("use_sliding_window", True):
            raise config.error("layer_types has sliding layers, but use_sliding_window is false")
    else:
        enabled = config.flag("use_sliding_window") and "sliding_window" in config
        sliding = [enabled and i >= config.count("max_window_layers", 0) for i in range(count)]
    return [config.size("sliding_window") if slides else None for slides in sliding]


def write(attentions: Sequence[GQAConfig]) -> dict[str, Any]:
    attention, windows = attentions[0], [one.window for one in attentions]
    return rope.write(attention.rope) | {
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "attention_bias": attention.out_bias,
        "layer_types": [SLIDING if window else FULL for window in windows],
        "use_sliding_window": any(windows),
        "sliding_window": next(filter(None, windows), None),
    }
