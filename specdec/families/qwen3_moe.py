"""Qwen3's mixtures of experts: a softmax routes, and no expert is shared."""

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import gqa, qwen_experts
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack


def layers(config: JsonConfig) -> Layers:
    # Unlike Qwen3's, a window is in every layer.
    attentions = gqa.read(config.under({"max_window_layers": 0}), qk_norm=True)
    return stack(config, attentions, qwen_experts.read(config))


FAMILY = DecoderFamily(
    architecture="Qwen3MoeForCausalLM",
    layers=layers,
    spell=qwen_experts.write,
    keys=gqa.KEYS | qwen_experts.KEYS,
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096},
)
