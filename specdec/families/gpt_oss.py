"""gpt-oss: attention with sinks, every other layer's in a window, and clamped experts."""

from dataclasses import replace
from typing import Any

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import gqa, qwen_experts
from specdec.families.keys.gqa import FULL, SLIDING
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack, write
from specdec.families.keys.mlp import ROUTED_KEYS
from specdec.layers.config import MoEConfig

_WINDOW = 128
_ROPES = ("rope_parameters", "rope_scaling")
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}


def layers(config: JsonConfig) -> Layers:
    depth = config.size("num_hidden_layers")
    attentions = [replace(one, sinks=True) for one in gqa.read(_completed(config, depth))]
    config.choice("swiglu_alpha", 1.702)
    keys = {"moe_intermediate_size": config.size("intermediate_size"), "norm_topk_prob": True}
    moe = replace(qwen_experts.read_moe(config.under(keys)), limit=config.number("swiglu_limit"))
    config.choice("experts_per_token", moe.experts_per_token)
    return stack(config, attentions, [moe] * depth)


def _completed(config: JsonConfig, depth: int) -> JsonConfig:
    """With the defaults that stand in for a null too, or for a key in any of its spellings."""
    if "layer_types" not in config:
        config = config.under({"layer_types": [(SLIDING, FULL)[i % 2] for i in range(depth)]})
    if not any(name in config for name in _ROPES):
        config = config.under({"rope_parameters": _YARN})
    if not any("rope_theta" in one for one in (config, *map(config.section, _ROPES))):
        config = config.under({"rope_theta": 150_000.0})
    return config


def spell(layers: Layers) -> dict[str, Any]:
    keys = {key: x for key, x in write(layers).items() if key not in ROUTED_KEYS}
    if isinstance(moe := layers[0].mlp, MoEConfig):
        keys |= {"num_local_experts": moe.experts, "num_experts_per_tok": moe.experts_per_token}
        keys |= {"intermediate_size": moe.width, "swiglu_limit": moe.limit}
    # transformers builds a sliding mask even if no layer slides.
    return keys | {"sliding_window": keys.get("sliding_window") or _WINDOW}


FAMILY = DecoderFamily(
    architecture="GptOssForCausalLM",
    layers=layers,
    spell=spell,
    keys={
        *gqa.KEYS,
        *("num_local_experts", "num_experts", "num_experts_per_tok", "experts_per_token"),
        *("swiglu_limit", "swiglu_alpha", "initial_context_length"),
    },
    defaults={
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "sliding_window": _WINDOW,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "swiglu_limit": 7.0,
    },
    stacks_experts=True,
)
