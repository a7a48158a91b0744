"""Tiny models and drafters with random weights, untidy enough to expose mistakes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specdec.drafters.base import Drafter, Plain
from specdec.drafters.dflash import DFlash, DFlashConfig
from specdec.drafters.dflash2 import DFlash2, DFlash2Config
from specdec.drafters.dspark import DSpark, DSparkConfig
from specdec.drafters.eagle import Eagle, EagleConfig
from specdec.drafters.eagle3 import Eagle3, Eagle3Config
from specdec.drafters.head import Offsets, VocabConfig
from specdec.drafters.model import ModelDrafter
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.drafters.ngram import NGram
from specdec.drafters.peagle import PEagle, PEagleConfig
from specdec.errors import SpecdecError
from specdec.families import registry
from specdec.families.keys.json_config import JsonConfig
from specdec.families.target import Target
from specdec.layers.config import GQAConfig, MLPConfig
from specdec.layers.norms import recentred

_KEYS: dict[str, Any] = {
    **{"hidden_size": 32, "intermediate_size": 40, "rms_norm_eps": 1e-6},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12},
    **{"q_lora_rank": 20, "kv_lora_rank": 16},
    **{"qk_nope_head_dim": 10, "qk_rope_head_dim": 4, "v_head_dim": 6},
    **{"index_n_heads": 14, "index_head_dim": 8, "index_topk": 6},
    **{"first_k_dense_replace": 1, "moe_intermediate_size": 12, "routed_scaling_factor": 1.5},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    **{"n_group": 1, "topk_group": 1},
}
"""A config for any family: each reads its own keys."""
_HYBRID = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "partial_rotary_factor": 0.5},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 6, "full_attention_interval": 2},
}
_QWEN_EXPERTS = {"num_experts": 8, "shared_expert_intermediate_size": 20}
_VARIED: dict[str, dict[str, Any]] = {
    "deepseek_v2": {"q_lora_rank": None},
    "deepseek_v3": {"n_group": 4, "topk_group": 2},
    "gemma4_text": {
        **{"sliding_window": 9, "global_head_dim": 16, "final_logit_softcapping": 5.0},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        **{"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2},
        **{"hidden_size_per_layer_input": 6},
    },
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 8, "swiglu_limit": 1.5},
    **{kimi: {"n_group": 1} for kimi in ("kimi_k2", "kimi_k25")},
    "mistral": {"sliding_window": 9},
    "qwen3_5_moe_text": _HYBRID | _QWEN_EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen3_next": _HYBRID | _QWEN_EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_moe": {"num_experts": 8, "mlp_only_layers": [0], "norm_topk_prob": True},
    "glm_moe_dsa": {"index_topk_freq": 2, "index_skip_topk_offset": 1},
}
_GQA = GQAConfig(heads=4, kv_heads=2, head_dim=12)

FAMILIES = tuple(registry.FAMILIES)
METHODS = (
    "none",
    "ngram",
    "eagle",
    "eagle3",
    "mtp",
    "dflash",
    "dspark",
    "model",
    "dflash2",
    "peagle",
)


def randomized[M](build: Callable[[nnx.Rngs], M], seed: int = 0) -> M:
    """Builds a module without compiling anything. Norm weights are not 1, nor biases 0."""
    rng = np.random.default_rng(seed)

    def fill(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
        values = rng.standard_normal(like.shape, np.float32)
        if like.ndim > 1:
            values /= like.shape[-1] ** 0.5
        elif "A_log" in jax.tree_util.keystr(path):
            values -= 3  # so that a state lasts for tens of tokens
        else:
            values = 0.2 * values + ("bias" not in jax.tree_util.keystr(path))
        return jax.device_put(values.astype(like.dtype))

    return recentred(jax.tree.map_with_path(fill, jax.eval_shape(lambda: build(nnx.Rngs(0)))))


def tiny_target(
    family: str = "llama",
    *,
    vocab_size: int = 67,
    layers: int = 2,
    max_length: int = 256,
    eos_ids: tuple[int, ...] = (),
    seed: int = 0,
    dtype: DTypeLike = jnp.float32,
) -> Target:
    """A random model of one of `FAMILIES`, or of a `model_type` that loads as one of them.

    A sliding window is 9 tokens long, and every second layer of a hybrid attends.

    >>> tiny_target("deepseek_v3", layers=3).config.depth
    3
    """
    if family not in registry.MODEL_TYPES:
        raise SpecdecError(f"family must be one of {list(FAMILIES)}, got {family!r}")
    varied = _VARIED.get(family, _VARIED.get(registry.MODEL_TYPES[family], {}))
    keys: dict[str, Any] = {
        "model_type": family,
        "vocab_size": vocab_size,
        "num_hidden_layers": layers,
    }
    keys |= {"max_position_embeddings": max_length, **_KEYS, **varied}
    if layers == 1:
        keys["full_attention_interval"] = 1
    config = registry.read_target(JsonConfig(keys), tied=False, eos_ids=eos_ids)
    build = registry.FAMILIES[config.family].build
    return randomized(lambda rngs: build(config, rngs=rngs, dtype=dtype), seed)


def tiny_drafter(method: str, target: Target, *, block_size: int = 6, seed: int = 1) -> Drafter:
    """A random drafter of one of `METHODS`. EAGLE-3 has a reduced vocabulary, DFlash a window.

    >>> tiny_drafter("dflash", tiny_target(), block_size=8).max_draft_tokens
    7
    """
    config = target.config
    last, vocab = config.mtp_layer, VocabConfig(size=config.vocab_size)
    if isinstance(own := last.attention, GQAConfig) and (own.gated or own.sinks):
        last = config.draft_layer  # which a published format can hold
    dense = dataclasses.replace(last, mlp=MLPConfig(width=40))
    tapped: dict[str, Any] = {"taps": (0, 1, config.depth), "target_hidden": config.hidden}

    def build[D](kind: Callable[..., D], settings: object) -> D:
        return randomized(lambda rngs: kind(settings, rngs=rngs, dtype=target.dtype), seed)

    full, sliding = (
        dataclasses.replace(dense, attention=dataclasses.replace(_GQA, qk_norm=True, window=window))
        for window in (None, 9)
    )
    block: dict[str, Any] = tapped | {"vocab": vocab, "block_size": block_size, "mask_token_id": 1}
    match method:
        case "none":
            return Plain()
        case "ngram":
            return NGram()
        case "eagle":
            return build(Eagle, EagleConfig(layers=(dense,), vocab=vocab))
        case "eagle3":
            ids = np.flatnonzero(np.arange(vocab.size) % 4 != 1)
            reduced = VocabConfig(size=vocab.size, draft_size=len(ids), own_head=True)
            eagle3 = build(Eagle3, Eagle3Config(layers=(dense,), vocab=reduced, **tapped))
            eagle3.d2t = Offsets(jnp.asarray(ids - np.arange(len(ids)), jnp.int32))
            return eagle3
        case "mtp":
            share = config.family == "glm_moe_dsa"
            return build(MTP, MTPConfig(layer=config.mtp_layer, vocab=vocab, index_share=share))
        case "dflash":
            return build(
                DFlash, DFlashConfig(layers=(sliding, full), causal=(True, False), **block)
            )
        case "dspark":
            block |= {"sample_from_anchor": True, "markov_rank": 5}
            return build(DSpark, DSparkConfig(layers=(full,), causal=(False,), **block))
        case "dflash2":
            block |= {
                "conv_group_size": 4,
                "selector_rank": 5,
                "selector_top_k": min(vocab.size, 4),
            }
            return build(DFlash2, DFlash2Config(layers=(full,), causal=(False,), **block))
        case "peagle":
            masks: dict[str, Any] = {"mask_token_id": 1, "drafts": block_size - 1}
            return build(PEagle, PEagleConfig(layers=(dense,) * 2, vocab=vocab, **masks, **tapped))
        case "model":
            family = config.family if config.family in FAMILIES else "llama"
            sizes: dict[str, Any] = {"vocab_size": vocab.size, "max_length": config.max_length}
            return ModelDrafter(
                tiny_target(family, layers=1, seed=seed, dtype=target.dtype, **sizes)
            )
    raise SpecdecError(f"method must be one of {list(METHODS)}, got {method!r}")
