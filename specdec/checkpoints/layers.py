"""Decoder layers as transformers' configs spell them. Targets and drafters share these keys."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from specdec.checkpoints.families import FAMILIES, Family
from specdec.checkpoints.indexers import INDEXED, indexer_keys, with_indexers
from specdec.checkpoints.json_config import JsonConfig
from specdec.checkpoints.rope import read_rope, write_rope
from specdec.errors import CheckpointError
from specdec.models.config import GQAConfig, LayerConfig, MLAConfig, MLPConfig, MoEConfig

FULL, SLIDING = "full_attention", "sliding_attention"


def read_layers(config: JsonConfig, family_name: str) -> tuple[LayerConfig, ...]:
    family = FAMILIES[family_name]
    config = config.over(family.defaults)
    config.choice("hidden_act", "silu", "swish")
    count = config.size("num_hidden_layers")
    attentions = (_read_mla if family.router else _read_gqa)(config, family, count)
    hidden, eps = config.size("hidden_size"), config.number("rms_norm_eps", 1e-6)
    return tuple(
        LayerConfig(hidden=hidden, attention=attention, mlp=mlp, norm_eps=eps)
        for attention, mlp in zip(attentions, _read_mlps(config, family, count), strict=True)
    )


def _read_gqa(config: JsonConfig, family: Family, count: int) -> Sequence[GQAConfig | MLAConfig]:
    config.choice("rope_interleaved", False)
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", config.size("hidden_size") // heads)
    if heads % kv_heads:
        raise config.error(f"num_key_value_heads {kv_heads} does not divide the {heads} heads")
    if head_dim % 2:
        raise config.error(f"head_dim must be even for RoPE, not {head_dim}")
    bias = config.flag("attention_bias") and not family.qkv_bias
    full = GQAConfig(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=read_rope(config)[0],
        qkv_bias=bias or family.qkv_bias,
        out_bias=bias,
        qk_norm=family.qk_norm,
    )
    return [dataclasses.replace(full, window=window) for window in _read_windows(config, count)]


def _read_windows(config: JsonConfig, count: int) -> list[int | None]:
    if "layer_types" in config:
        kinds = config.per_layer("layer_types", count, FULL, SLIDING)
        sliding = [kind == SLIDING for kind in kinds]
        if any(sliding) and not config.flag("use_sliding_window", True):
            raise config.error("layer_types has sliding layers, but use_sliding_window is false")
    else:
        enabled = config.flag("use_sliding_window") and "sliding_window" in config
        sliding = [enabled and i >= config.count("max_window_layers", 0) for i in range(count)]
    return [config.size("sliding_window") if slides else None for slides in sliding]


def _read_mla(config: JsonConfig, family: Family, count: int) -> Sequence[GQAConfig | MLAConfig]:
    config.per_layer("layer_types", count, *(INDEXED if family.indexer else [FULL]))
    if "q_lora_rank" not in config.values:
        raise config.error("q_lora_rank is missing (null stands for a single q_proj)")
    if (rope_dim := config.size("qk_rope_head_dim")) % 2:
        raise config.error(f"qk_rope_head_dim must be even, not {rope_dim}")
    rope, mscale = read_rope(config, interleaved=config.flag("rope_interleave", True))
    attention = MLAConfig(
        heads=config.size("num_attention_heads"),
        q_rank=config.count("q_lora_rank", 0) or None,
        kv_rank=config.size("kv_lora_rank"),
        nope_dim=config.size("qk_nope_head_dim"),
        rope_dim=rope_dim,
        value_dim=config.size("v_head_dim"),
        rope=rope,
        mscale=mscale,
        bias=config.flag("attention_bias"),
    )
    return with_indexers(attention, config, family, count)


def _read_mlps(config: JsonConfig, family: Family, count: int) -> list[MLPConfig | MoEConfig]:
    if "mlp_layer_types" in config and family.router:
        kinds = config.per_layer("mlp_layer_types", count, "dense", "sparse")
        dense = [kind == "dense" for kind in kinds]
    else:
        first_sparse = config.count("first_k_dense_replace", 0) if family.router else count
        dense = [index < first_sparse for index in range(count)]
    return [
        MLPConfig(width=config.size("intermediate_size"), bias=config.flag("mlp_bias"))
        if is_dense
        else _read_moe(config, family)
        for is_dense in dense
    ]


def _read_moe(config: JsonConfig, family: Family) -> MoEConfig:
    scoring = config.choice("scoring_func", family.router)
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


def write_layers(layers: Sequence[LayerConfig], *family_names: str) -> dict[str, Any]:
    """The keys of the first of these families that reads back as exactly these layers."""
    keys = _layer_keys(layers)
    for name in family_names:
        try:
            if _rounded(read_layers(JsonConfig(keys), name)) == _rounded(layers):
                return {"model_type": name, **keys}
        except CheckpointError:
            continue
    kinds = "\n".join(str(layer) for layer in dict.fromkeys(layers))
    raise CheckpointError(f"no {' or '.join(family_names)} config can describe:\n{kinds}")


def _rounded(layers: Sequence[LayerConfig]) -> Any:
    """YaRN's factors pass through a logarithm on their way to a config and back."""
    text = json.dumps([dataclasses.asdict(layer) for layer in layers])
    return json.loads(text, parse_float=lambda number: float(f"{float(number):.9g}"))


def _layer_keys(layers: Sequence[LayerConfig]) -> dict[str, Any]:
    first = layers[0]
    keys = {
        "hidden_size": first.hidden,
        "num_hidden_layers": len(layers),
        "num_attention_heads": first.attention.heads,
        "hidden_act": "silu",
        "rms_norm_eps": first.norm_eps,
    }
    if isinstance(first.attention, GQAConfig):
        windows = [getattr(layer.attention, "window", None) for layer in layers]
        keys |= _gqa_keys(first.attention, windows)
    else:
        keys |= _mla_keys(first.attention, [isinstance(layer.mlp, MLPConfig) for layer in layers])
        keys |= indexer_keys(layers)
    for mlp in dict.fromkeys(layer.mlp for layer in layers):
        if isinstance(mlp, MLPConfig):
            keys |= {"intermediate_size": mlp.width, "mlp_bias": mlp.bias}
        else:
            keys |= _moe_keys(mlp)
    return keys


def _gqa_keys(attention: GQAConfig, windows: list[int | None]) -> dict[str, Any]:
    return write_rope(attention.rope) | {
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "attention_bias": attention.out_bias,
        "layer_types": [SLIDING if window else FULL for window in windows],
        "use_sliding_window": any(windows),
        "sliding_window": next(filter(None, windows), None),
    }


def _mla_keys(attention: MLAConfig, dense: list[bool]) -> dict[str, Any]:
    return write_rope(attention.rope, attention.mscale) | {
        "num_key_value_heads": attention.heads,
        "q_lora_rank": attention.q_rank,
        "kv_lora_rank": attention.kv_rank,
        "qk_nope_head_dim": attention.nope_dim,
        "qk_rope_head_dim": attention.rope_dim,
        "v_head_dim": attention.value_dim,
        "rope_interleave": attention.rope.interleaved,
        "attention_bias": attention.bias,
        # DeepSeek's classes read the first of these keys, and GLM's the second.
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
