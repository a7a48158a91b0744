"""Qwen3-Next: the first of Qwen's hybrids, whose DeltaNet groups its projections by key head."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import hybrid, qwen_experts
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers


def layers(config: JsonConfig) -> Layers:
    return hybrid.read(config, qwen_experts.read(config, shared=True), grouped=True)


FAMILY = DecoderFamily(
    architecture="Qwen3NextForCausalLM",
    layers=layers,
    spell=hybrid.write,
    keys=hybrid.KEYS | qwen_experts.KEYS | {qwen_experts.SHARED},
    defaults=hybrid.DEFAULTS | {"norm_topk_prob": True},
    mtp_apart=True,
)
