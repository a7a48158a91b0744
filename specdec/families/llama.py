"""Llama 2 and 3, and the models that share their config, such as SmolLM2."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import gqa, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    window = config.count("sliding_window", 0)
    binds = 0 < window < config.size("max_position_embeddings", window + 1)
    if binds and "use_sliding_window" not in config and "layer_types" not in config:
        raise config.error(
            "sliding_window is set, but neither use_sliding_window nor layer_types says "
            "whether it applies"
        )
    return stack(config, gqa.read(config), mlp.read_dense(config))


FAMILY = DecoderFamily(
    architecture="LlamaForCausalLM",
    layers=layers,
    keys=gqa.KEYS,
    defaults={"max_position_embeddings": 2048},
)
