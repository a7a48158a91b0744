"""Feed-forward blocks: dense, or DeepSeek's routed experts after some dense layers."""

from collections.abc import Sequence
from typing import Any, Literal

from specdec.families.keys.json_config import JsonConfig
from specdec.layers.config import MLPConfig, MoEConfig

type Scoring = Literal["softmax", "sigmoid"]

ROUTED_KEYS = {
    *("mlp_layer_types", "first_k_dense_replace", "moe_layer_freq", "moe_intermediate_size"),
    *("n_routed_experts", "n_shared_experts", "num_experts_per_tok", "n_group", "topk_group"),
    *("scoring_func", "topk_method", "norm_topk_prob", "routed_scaling_factor"),
}


def read_dense(config: JsonConfig) -> list[MLPConfig]:
    return [read_mlp(config)] * config.size("num_hidden_layers")


def read_routed(config: JsonConfig, router: Scoring) -> list[MLPConfig | MoEConfig]:
    count = config.size("num_hidden_layers")
    if "mlp_layer_types" in config:
        kinds = config.per_layer("mlp_layer_types", count, "dense", "sparse")
        dense = [kind == "dense" for kind in kinds]
    else:
        dense = [index < config.count("first_k_dense_replace", 0) for index in range(count)]
    return [read_mlp(config) if is_dense else _read_moe(config, router) for is_dense in dense]


def read_mlp(config: JsonConfig) -> MLPConfig:
    return MLPConfig(width=config.size("intermediate_size"), bias=config.flag("mlp_bias"))


def _read_moe(config: JsonConfig, router: Scoring) -> MoEConfig:
    scoring = config.choice("scoring_func", router)
    config.choice("moe_layer_freq", 1)
    config.choice("mlp_bias", False)
    if scoring == "softmax":
        method = config.choice("topk_method", "greedy", "group_limited_greedy")
        # DeepSeek's code and transformers' give this option different meanings.
        normalize = config.choice("norm_topk_prob", False)
    else:
        method = config.choice("topk_method", "noaux_tc")
        normalize = config.flag("norm_topk_prob", True)
    moe = MoEConfig(
        width=config.size("moe_intermediate_size"),
        experts=config.size("n_routed_experts"),
        experts_per_token=config.size("num_experts_per_tok"),
        shared_experts=config.count("n_shared_experts", 0),
        scoring=scoring,
        groups=1 if method == "greedy" else config.size("n_group", 1),
        groups_per_token=1 if method == "greedy" else config.size("topk_group", 1),
        normalize=normalize,
        scale=config.number("routed_scaling_factor", 1.0),
    )
    reachable = moe.experts // moe.groups * moe.groups_per_token
    if moe.experts % moe.groups or not moe.experts_per_token <= reachable <= moe.experts:
        raise config.error(
            f"cannot route to num_experts_per_tok {moe.experts_per_token} of n_routed_experts "
            f"{moe.experts} within topk_group {moe.groups_per_token} of n_group {moe.groups}"
        )
    return moe


def write(mlps: Sequence[MLPConfig | MoEConfig]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for mlp in dict.fromkeys(mlps):
        if isinstance(mlp, MLPConfig):
            keys |= {"intermediate_size": mlp.width, "mlp_bias": mlp.bias}
        else:
            keys |= _moe_keys(mlp)
    return keys


def write_pattern(mlps: Sequence[MLPConfig | MoEConfig]) -> dict[str, Any]:
    """Which layers are dense. DeepSeek's classes read the first key, and GLM's the second."""
    dense = [isinstance(mlp, MLPConfig) for mlp in mlps]
    return {
        "first_k_dense_replace": [*dense, False].index(False),
        "mlp_layer_types": ["dense" if is_dense else "sparse" for is_dense in dense],
    }


def _moe_keys(moe: MoEConfig) -> dict[str, Any]:
    softmax_method = "group_limited_greedy" if moe.groups > 1 else "greedy"
    return {
        "moe_intermediate_size": moe.width,
        "n_routed_experts": moe.experts,
        "num_experts_per_tok": moe.experts_per_token,
        "n_shared_experts": moe.shared_experts,
        "scoring_func": moe.scoring,
        "topk_method": softmax_method if moe.scoring == "softmax" else "noaux_tc",
        "n_group": moe.groups,
        "topk_group": moe.groups_per_token,
        "norm_topk_prob": moe.normalize,
        "routed_scaling_factor": moe.scale,
    }
