"""DeepSeek-V3.2: V3 with sparse attention, whose indexer rotates halves."""

from specdec.families import deepseek_v3
from specdec.families.decoder import DecoderFamily
from specdec.families.keys import indexer, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    return stack(
        config, indexer.read(config, interleaved=False), mlp.read_routed(config, "sigmoid")
    )


FAMILY = DecoderFamily(
    architecture="DeepseekV32ForCausalLM",
    layers=layers,
    keys=indexer.KEYS | mlp.ROUTED_KEYS,
    defaults={**deepseek_v3.FAMILY.defaults, "max_position_embeddings": 163840},
)
