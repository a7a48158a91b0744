"""Llama 2 and 3, and the models that share their config, such as SmolLM2."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import gqa, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    return stack(config, gqa.read(config), mlp.read_dense(config))


FAMILY = DecoderFamily(
    architecture="LlamaForCausalLM", layers=layers, defaults={"max_position_embeddings": 2048}
)
