"""The model families, and what each assumes where its config is silent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from specdec.checkpoints.json_config import JsonConfig


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Those of transformers' config class. Sizes have none: a config must state them."""
    qk_norm: bool = False
    qkv_bias: bool = False
    """Biases on q, k and v alone, whatever `attention_bias` says."""
    router: Literal["softmax", "sigmoid"] | None = None
    """Set for the families with MLA and routed experts."""
    indexer: Literal["halves", "pairs"] | None = None
    """Set for the families with sparse attention: which channels its indexer rotates together."""


_V2 = {"n_shared_experts": 2, "max_position_embeddings": 2048}
_V3 = {
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
    "max_position_embeddings": 4096,
}
_GLM = {
    "n_shared_experts": 1,
    "routed_scaling_factor": 1.8,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202_752,
}
_V32 = _V3 | {"max_position_embeddings": 163_840}
_GLM_DSA = _GLM | {"routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, qk_norm=True),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", _V2, router="softmax"),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", _V3, router="sigmoid"),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", _GLM, router="sigmoid"),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", _V32, router="sigmoid", indexer="halves"),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", _GLM_DSA, router="sigmoid", indexer="pairs"),
}


def family_name(config: JsonConfig) -> str:
    config.text("model_type")
    return config.choice("model_type", *FAMILIES)
