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
from specdec.drafters.dspark import DSpark, DSparkConfig
from specdec.drafters.eagle import Eagle, EagleConfig
from specdec.drafters.eagle3 import Eagle3, Eagle3Config
from specdec.drafters.head import Offsets, VocabConfig
from specdec.drafters.model import ModelDrafter
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.drafters.ngram import NGram
from specdec.errors import SpecdecError
from specdec.models.config import (
    GQAConfig,
    IndexerConfig,
    LayerConfig,
    MLAConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
    RopeConfig,
)
from specdec.models.transformer import Transformer

_GQA = GQAConfig(heads=4, kv_heads=2, head_dim=12)
_MLA = MLAConfig(heads=4, q_rank=20, kv_rank=16, nope_dim=10, rope_dim=4, value_dim=6)
_INDEXER = IndexerConfig(heads=14, head_dim=8, top_k=6, rope_dim=4)
_GLM_INDEXER = dataclasses.replace(_INDEXER, rope=RopeConfig(interleaved=True))
_MLP = MLPConfig(width=40)
_MOE = MoEConfig(width=12, experts=8, experts_per_token=2, shared_experts=1, scale=1.5)

FAMILIES: dict[str, tuple[GQAConfig | MLAConfig, MLPConfig | MoEConfig]] = {
    "llama": (_GQA, _MLP),
    "qwen2": (dataclasses.replace(_GQA, qkv_bias=True), _MLP),
    "qwen3": (dataclasses.replace(_GQA, qk_norm=True), _MLP),
    "deepseek_v2": (
        dataclasses.replace(_MLA, q_rank=None),
        dataclasses.replace(_MOE, scoring="softmax", normalize=False),
    ),
    "deepseek_v3": (_MLA, dataclasses.replace(_MOE, groups=4, groups_per_token=2)),
    "glm4_moe_lite": (_MLA, _MOE),
    "deepseek_v32": (dataclasses.replace(_MLA, indexer=_INDEXER), _MOE),
    "glm_moe_dsa": (dataclasses.replace(_MLA, indexer=_GLM_INDEXER), _MOE),
}
METHODS = ("none", "ngram", "eagle", "eagle3", "mtp", "dflash", "dspark", "model")


def randomized[M](build: Callable[[nnx.Rngs], M], seed: int = 0) -> M:
    """Builds a module without compiling anything. Norm weights are not 1, nor biases 0."""
    rng = np.random.default_rng(seed)

    def fill(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> jax.Array:
        values = rng.standard_normal(like.shape, np.float32)
        if like.ndim > 1:
            values /= like.shape[-1] ** 0.5
        else:
            values = 0.2 * values + ("bias" not in jax.tree_util.keystr(path))
        return jax.device_put(values.astype(like.dtype))

    return jax.tree.map_with_path(fill, jax.eval_shape(lambda: build(nnx.Rngs(0))))


def tiny_target(
    family: str = "llama",
    *,
    vocab_size: int = 67,
    layers: int = 2,
    max_length: int = 256,
    eos_ids: tuple[int, ...] = (),
    seed: int = 0,
    dtype: DTypeLike = jnp.float32,
) -> Transformer:
    """A random model of one of `FAMILIES`. Its first layer is dense, as in the real ones."""
    if family not in FAMILIES:
        raise SpecdecError(f"family must be one of {list(FAMILIES)}, got {family!r}")
    attention, mlp = FAMILIES[family]
    # In GLM, every other layer shares the indices of the one before it.
    attentions = attention, _MLA if family == "glm_moe_dsa" else attention
    config = ModelConfig(
        family=family,
        vocab_size=vocab_size,
        layers=tuple(
            LayerConfig(hidden=32, attention=attentions[index % 2], mlp=mlp if index else _MLP)
            for index in range(layers)
        ),
        max_length=max_length,
        eos_ids=eos_ids,
    )
    return randomized(lambda rngs: Transformer(config, rngs=rngs, dtype=dtype), seed)


def tiny_drafter(
    method: str, target: Transformer, *, block_size: int = 6, seed: int = 1
) -> Drafter:
    """A random drafter of one of `METHODS`. EAGLE-3 has a reduced vocabulary, DFlash a window."""
    config = target.config
    last, vocab = config.layers[-1], VocabConfig(size=config.vocab_size)
    dense = dataclasses.replace(last, mlp=_MLP)
    tapped: dict[str, Any] = {"taps": (0, 1, len(config.layers)), "target_hidden": config.hidden}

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
        case "model":
            small = dataclasses.replace(config, layers=config.layers[:1])
            return ModelDrafter(build(Transformer, small))
    raise SpecdecError(f"method must be one of {list(METHODS)}, got {method!r}")
