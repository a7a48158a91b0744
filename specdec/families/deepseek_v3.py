"""DeepSeek-V3, R1 and Kimi K2 to K2.6: latent attention, and experts routed by biased sigmoids."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import mla, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    return stack(config, mla.read(config), mlp.read_routed(config, "sigmoid"))


FAMILY = DecoderFamily(
    architecture="DeepseekV3ForCausalLM",
    aliases=("kimi_k2",),
    wrappers=("kimi_k25",),
    layers=layers,
    keys=mla.KEYS | mlp.ROUTED_KEYS,
    defaults={
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "max_position_embeddings": 4096,
    },
)
