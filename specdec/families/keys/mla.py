"""Multi-head latent attention."""

from collections.abc import Sequence
from typing import Any

from specdec.families.keys import rope
from specdec.families.keys.gqa import FULL
from specdec.families.keys.json_config import JsonConfig
from specdec.layers.config import MLAConfig

LATENT_EPS = "latent_norm_eps"
"""specdec's own key. DeepSeek's code fixes the value at 1e-6, whatever `rms_norm_eps` says."""
KEYS = {
    *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("rope_interleave", "attention_bias", "layer_types"),
    LATENT_EPS,
    *("num_key_value_heads", "head_dim", "qk_head_dim"),  # the others determine these
}


def with_one_epsilon(config: JsonConfig) -> JsonConfig:
    """For models whose trainer gives the latents' norms `rms_norm_eps`, like all the others.

    Z.ai's (slime) and TorchSpec do, and vLLM and SGLang serve them so. transformers does not.
    """
    return config.over({LATENT_EPS: config.number("rms_norm_eps", 1e-6)})


def read(config: JsonConfig, kinds: Sequence[str] = (FULL,)) -> list[MLAConfig]:
    """Each layer's. `kinds` are what `layer_types` may call it."""
    count = config.size("num_hidden_layers")
    config.per_layer("layer_types", count, *kinds)
    if "q_lora_rank" not in config.values:
        raise config.error("q_lora_rank is missing (null stands for a single q_proj)")
    if (rope_dim := config.size("qk_rope_head_dim")) % 2:
        raise config.error(f"qk_rope_head_dim must be even, not {rope_dim}")
    rotation, mscale = rope.read(config, interleaved=config.flag("rope_interleave", True))
    attention = MLAConfig(
        heads=config.size("num_attention_heads"),
        q_rank=config.count("q_lora_rank", 0) or None,
        kv_rank=config.size("kv_lora_rank"),
        nope_dim=config.size("qk_nope_head_dim"),
        rope_dim=rope_dim,
        value_dim=config.size("v_head_dim"),
        rope=rotation,
        mscale=mscale,
        latent_eps=config.number(LATENT_EPS, 1e-6),
        bias=config.flag("attention_bias"),
    )
    return [attention] * count


def write(attention: MLAConfig) -> dict[str, Any]:
    return rope.write(attention.rope, attention.mscale) | {
        "num_key_value_heads": attention.heads,
        "q_lora_rank": attention.q_rank,
        "kv_lora_rank": attention.kv_rank,
        "qk_nope_head_dim": attention.nope_dim,
        "qk_rope_head_dim": attention.rope_dim,
        "v_head_dim": attention.value_dim,
        "rope_interleave": attention.rope.interleaved,
        "attention_bias": attention.bias,
        LATENT_EPS: attention.latent_eps,
    }
