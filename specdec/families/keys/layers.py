"""Whole decoder layers, from their attention and feed-forward blocks."""

from collections.abc import Sequence
from typing import Any

from specdec.families.keys import gqa, indexer, mla, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.layers.config import (
    DeltaNetConfig,
    GQAConfig,
    LayerConfig,
    MLAConfig,
    MLPConfig,
    MoEConfig,
)

type Layers = tuple[LayerConfig, ...]

KEYS = {
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "rms_norm_eps"),
    *("intermediate_size", "mlp_bias", "hidden_act", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    "original_max_position_embeddings",
}
"""Those of every decoder, whatever its attention."""


def stack(
    config: JsonConfig,
    attentions: Sequence[GQAConfig | MLAConfig | DeltaNetConfig],
    mlps: Sequence[MLPConfig | MoEConfig],
) -> Layers:
    config.choice("hidden_act", "silu", "swish")
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps", 1e-6)
    return tuple(
        LayerConfig(hidden=hidden, attention=attention, mlp=mlp, norm_eps=eps)
        for attention, mlp in zip(attentions, mlps, strict=True)
    )


def attending(layers: Layers) -> list[GQAConfig | MLAConfig]:
    """The attention of those layers that have any."""
    return [one.attention for one in layers if not isinstance(one.attention, DeltaNetConfig)]


def write(layers: Layers) -> dict[str, Any]:
    first, mlps = layers[0], [layer.mlp for layer in layers]
    keys = mlp.write(mlps) | {
        "hidden_size": first.hidden,
        "num_hidden_layers": len(layers),
        "num_attention_heads": attending(layers)[0].heads,
        "hidden_act": "silu",
        "rms_norm_eps": first.norm_eps,
    }
    attentions = attending(layers)
    if grouped := [one for one in attentions if isinstance(one, GQAConfig)]:
        keys |= gqa.write(grouped)
    if latent := [one for one in attentions if isinstance(one, MLAConfig)]:
        keys |= mla.write(latent[0]) | indexer.write(latent) | mlp.write_pattern(mlps)
    return keys
