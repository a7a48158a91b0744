"""Mistral: Llama whose sliding window, if it has one, is in every layer."""

from typing import Any

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import gqa, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack, write


def layers(config: JsonConfig) -> Layers:
    windowed = config.under({"use_sliding_window": True, "max_window_layers": 0})
    return stack(config, gqa.read(windowed), mlp.read_dense(config))


def spell(layers: Layers) -> dict[str, Any]:
    """transformers takes a config with `layer_types` for Ministral's, whose layers alternate."""
    keys = write(layers)
    if len(set(keys.get("layer_types", ()))) == 1:
        del keys["layer_types"]
    return keys


FAMILY = DecoderFamily(
    architecture="MistralForCausalLM",
    layers=layers,
    spell=spell,
    keys=gqa.KEYS,
    defaults={"max_position_embeddings": 131072, "sliding_window": 4096},
)
