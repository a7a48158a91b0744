"""Sparse attention: the indexer, and which layers have one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specdec.families.keys import mla
from specdec.families.keys.json_config import JsonConfig
from specdec.layers.config import IndexerConfig, MLAConfig

_INDEXED = ("indexed_attention", "deepseek_sparse_attention", "full_attention")
"""What `layer_types` may call a sparse layer."""

_FULL, _SHARED = "full", "shared"
KEYS = mla.KEYS | {
    *("index_n_heads", "index_head_dim", "index_topk", "indexer_rope_interleave", "indexer_types"),
    *("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
}


def read(config: JsonConfig, *, interleaved: bool) -> list[MLAConfig]:
    """Each layer's attention. An `interleaved` indexer rotates adjacent pairs, not halves."""
    attention, count = mla.read(config, _INDEXED)[0], config.size("num_hidden_layers")
    indexer = IndexerConfig(
        heads=config.size("index_n_heads"),
        head_dim=config.size("index_head_dim"),
        top_k=config.size("index_topk"),
        rope_dim=attention.rope_dim,
        rope=replace(attention.rope, interleaved=interleaved),
    )
    config.choice("indexer_rope_interleave", indexer.rope.interleaved)
    if attention.q_rank is None:
        raise config.error("the indexer reads the query latent, so q_lora_rank cannot be null")
    if indexer.head_dim < indexer.rope_dim:
        raise config.error(
            f"index_head_dim {indexer.head_dim} is less than qk_rope_head_dim {indexer.rope_dim}"
        )
    kinds = _indexer_types(config, count)
    if kinds[0] == _SHARED:
        raise config.error("the first layer shares indices, but no earlier layer has an indexer")
    return [replace(attention, indexer=indexer if kind == _FULL else None) for kind in kinds]


def _indexer_types(config: JsonConfig, count: int) -> Sequence[str]:
    if "indexer_types" in config:
        return config.per_layer("indexer_types", count, _FULL, _SHARED)
    if (key := "index_topk_pattern") in config:
        pattern = config.values[key]
        if isinstance(pattern, str):
            pattern = [{"F": _FULL, "S": _SHARED}.get(letter, letter) for letter in pattern]
        return JsonConfig({key: pattern}, config.where).per_layer(key, count, _FULL, _SHARED)
    period = max(config.count("index_topk_freq", 1), 1)
    offset = config.count("index_skip_topk_offset", 2)
    return [_SHARED if max(index - offset + 1, 0) % period else _FULL for index in range(count)]


def write(attentions: Sequence[MLAConfig]) -> dict[str, Any]:
    indexers = [attention.indexer for attention in attentions]
    if indexers[0] is None:
        return {}
    return {
        "index_n_heads": indexers[0].heads,
        "index_head_dim": indexers[0].head_dim,
        "index_topk": indexers[0].top_k,
        "indexer_types": [_FULL if indexer else _SHARED for indexer in indexers],
    }
