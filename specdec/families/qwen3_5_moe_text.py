"""The hybrids of Qwen3.5 to 3.8 that have experts, in every layer."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import hybrid, qwen_experts
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers


def layers(config: JsonConfig) -> Layers:
    moe = qwen_experts.read_moe(config.under({"norm_topk_prob": True}), shared=True)
    return hybrid.read(config, [moe] * config.size("num_hidden_layers"))


FAMILY = DecoderFamily(
    architecture="Qwen3_5MoeForCausalLM",
    wrappers=("qwen3_5_moe",),
    layers=layers,
    spell=hybrid.write,
    keys=hybrid.KEYS | qwen_experts.KEYS | {qwen_experts.SHARED},
    defaults=hybrid.DEFAULTS,
    mtp_apart=True,
)
