"""GLM-5: sparse attention whose indexer rotates pairs, and may serve several layers."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import indexer, mla, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    attentions = indexer.read(mla.with_one_epsilon(config), interleaved=True)
    return stack(config, attentions, mlp.read_routed(config, "sigmoid"))


FAMILY = DecoderFamily(
    architecture="GlmMoeDsaForCausalLM",
    layers=layers,
    keys=indexer.KEYS | mlp.ROUTED_KEYS,
    defaults={
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
        "rms_norm_eps": 1e-05,
        "max_position_embeddings": 202752,
    },
)
