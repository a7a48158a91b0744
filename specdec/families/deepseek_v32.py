"""DeepSeek-V3.2: V3 with sparse attention, whose indexer rotates halves."""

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
    defaults={
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "max_position_embeddings": 163840,
    },
)
