"""Qwen2 and 2.5: Llama with biases on q, k and v."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import gqa, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    return stack(config, gqa.read(config, qkv_bias=True), mlp.read_dense(config))


FAMILY = DecoderFamily(
    architecture="Qwen2ForCausalLM",
    layers=layers,
    keys=gqa.KEYS,
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28},
)
