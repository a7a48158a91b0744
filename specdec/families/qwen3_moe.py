"""Qwen3's mixtures of experts: a softmax routes, and no expert is shared."""

from typing import Any

from specdec.families.decoder import DecoderFamily
from specdec.families.keys import gqa, mlp
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers, stack, write
from specdec.layers.config import MoEConfig

_EXPERT_KEYS = {
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"),
}


def layers(config: JsonConfig) -> Layers:
    dense, step = config.counts("mlp_only_layers", ()), config.size("decoder_sparse_step", 1)
    mlps = [
        mlp.read_mlp(config) if index in dense or (index + 1) % step else _read_moe(config)
        for index in range(config.size("num_hidden_layers"))
    ]
    # Unlike Qwen3's, a window is in every layer.
    return stack(config, gqa.read(config.under({"max_window_layers": 0}), qk_norm=True), mlps)


def _read_moe(config: JsonConfig) -> MoEConfig:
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
    )


def spell(layers: Layers) -> dict[str, Any]:
    keys = write(layers)
    dense = [index for index, layer in enumerate(layers) if not isinstance(layer.mlp, MoEConfig)]
    if "n_routed_experts" in keys:
        keys["num_experts"] = keys["n_routed_experts"]
    foreign = mlp.ROUTED_KEYS - _EXPERT_KEYS
    return {key: x for key, x in keys.items() if key not in foreign} | {"mlp_only_layers": dense}


FAMILY = DecoderFamily(
    architecture="Qwen3MoeForCausalLM",
    layers=layers,
    spell=spell,
    keys=gqa.KEYS | _EXPERT_KEYS,
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096},
)
