"""DeepSeek-V2: latent attention, and experts routed by a softmax."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import mla, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    return stack(config, mla.read(config), mlp.read_routed(config, "softmax"))


FAMILY = DecoderFamily(
    architecture="DeepseekV2ForCausalLM",
    layers=layers,
    keys=mla.KEYS | mlp.ROUTED_KEYS,
    defaults={"n_shared_experts": 2, "max_position_embeddings": 2048},
)
