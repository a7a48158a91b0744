"""Routed experts as Qwen spells them. A softmax routes."""

from typing import Any

from specdec.families.keys import layers, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers
from specdec.layers.config import MLPConfig, MoEConfig

SHARED = "shared_expert_intermediate_size"
KEYS = {
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"),
}


def read(config: JsonConfig, *, shared: bool = False) -> list[MLPConfig | MoEConfig]:
    dense, step = config.counts("mlp_only_layers", ()), config.size("decoder_sparse_step", 1)
    return [
        mlp.read_mlp(config) if index in dense or (index + 1) % step else read_moe(config, shared)
        for index in range(config.size("num_hidden_layers"))
    ]


def read_moe(config: JsonConfig, shared: bool = False) -> MoEConfig:
    config.choice("mlp_bias", False)
    experts = config.size("num_local_experts" if "num_local_experts" in config else "num_experts")
    if (chosen := config.size("num_experts_per_tok")) > experts:
        raise config.error(f"cannot route to num_experts_per_tok {chosen} of {experts} experts")
    return MoEConfig(
        width=config.size("moe_intermediate_size"),
        experts=experts,
        experts_per_token=chosen,
        scoring="softmax",
        normalize=config.flag("norm_topk_prob"),
        gated_shared_width=config.size(SHARED) if shared else 0,
    )


def write(stack: Layers) -> dict[str, Any]:
    """The layers' keys, with these in place of DeepSeek's."""
    keys = {k: x for k, x in layers.write(stack).items() if k not in mlp.ROUTED_KEYS - KEYS}
    mlps = [layer.mlp for layer in stack]
    if moe := next((one for one in mlps if isinstance(one, MoEConfig)), None):
        keys["num_experts"] = moe.experts
        keys |= {SHARED: moe.gated_shared_width} if moe.gated_shared_width else {}
    return keys | {"mlp_only_layers": [i for i, x in enumerate(mlps) if isinstance(x, MLPConfig)]}
