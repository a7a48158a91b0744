"""Qwen3: Llama with a norm on each head's query and key."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import gqa, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    return stack(config, gqa.read(config, qk_norm=True), mlp.read_dense(config))


FAMILY = DecoderFamily(
    architecture="Qwen3ForCausalLM",
    layers=layers,
    keys=gqa.KEYS,
    defaults={
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "head_dim": 128,
    },
)
