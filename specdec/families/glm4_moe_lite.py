"""GLM-4.7-Flash: DeepSeek-V3's layers, with other defaults."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import mla, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    return stack(config, mla.read(mla.with_one_epsilon(config)), mlp.read_routed(config, "sigmoid"))


FAMILY = DecoderFamily(
    architecture="Glm4MoeLiteForCausalLM",
    layers=layers,
    keys=mla.KEYS | mlp.ROUTED_KEYS,
    defaults={
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.8,
        "first_k_dense_replace": 1,
        "rms_norm_eps": 1e-05,
        "max_position_embeddings": 202752,
    },
)
