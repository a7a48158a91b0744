"""GLM-4.5 to 4.7: grouped-query attention that rotates half a head, and DeepSeek-V3's experts."""

from typing import Any

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import gqa, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack, write
from specdec.layers.config import GQAConfig


def layers(config: JsonConfig) -> Layers:
    qk_norm, qkv_bias = config.flag("use_qk_norm"), config.flag("attention_bias")
    attentions = gqa.read(config, qk_norm=qk_norm, qkv_bias=qkv_bias, rope_fraction=0.5)
    return stack(config, attentions, mlp.read_routed(config, "sigmoid"))


def spell(layers: Layers) -> dict[str, Any]:
    keys = write(layers) | mlp.write_pattern([layer.mlp for layer in layers])
    if isinstance(attention := layers[0].attention, GQAConfig):
        keys |= {"attention_bias": attention.qkv_bias, "use_qk_norm": attention.qk_norm}
        keys["partial_rotary_factor"] = attention.rope.fraction
    return keys


FAMILY = DecoderFamily(
    architecture="Glm4MoeForCausalLM",
    layers=layers,
    spell=spell,
    keys=gqa.KEYS | mlp.ROUTED_KEYS | {"use_qk_norm"},
    defaults={
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "rms_norm_eps": 1e-05,
        "max_position_embeddings": 131072,
    },
)
