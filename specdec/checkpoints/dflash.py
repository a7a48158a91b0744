"""DFlash and DSpark in the formats of Z Lab, speculators and the other trainers."""

import warnings
from dataclasses import replace
from typing import Any

from specdec.checkpoints import speculators
from specdec.checkpoints.reading import TORCHSPEC_DEPTH, Reading
from specdec.checkpoints.vocabulary import read_vocabulary
from specdec.checkpoints.weights import Spelling
from specdec.drafters.dflash import DFlashConfig
from specdec.drafters.dflash2 import DFlash2Config
from specdec.drafters.dspark import DSparkConfig
from specdec.families.keys.gqa import SLIDING
from specdec.families.target import TargetConfig
from specdec.layers.config import LayerConfig

FAMILIES = ("qwen3",)

_AUX_IDS = "aux_hidden_state_layer_ids"
_CAUSAL = ("is_causal", "causal", "causal_head")
# Switches of other variants, at the values that mean plain DFlash.
_PLAIN = {
    "pure_draft_prefix_len": 0,
    "attention_mode": "gqa",
    "fc_norm": False,
    "logit_scale": 1.0,
    "use_aux_hidden_state": True,
    "rope_is_neox_style": True,
}
_MIXED = "in this format vLLM runs every layer causal if any is, so its drafts will be worse"
_TORCHSPEC_NAMES = {"fc": "context_proj", "hidden_norm": "context_norm", "norm": "final_norm"}
KEYS = {
    _AUX_IDS,
    *_CAUSAL,
    *_PLAIN,
    *("target_layer_ids", "block_size", "mask_token_id", "sample_from_anchor", "shift_label"),
    *("use_swa", "swa_window_size", "sliding_window_non_causal", "projector_type"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
}


def read(reading: Reading, *, dspark: bool = False, name: str = "DFlash") -> DFlashConfig:
    config = reading.config
    for key, value in _PLAIN.items():
        config.choice(key, value)
    block_size = config.size("block_size", 8 if reading.is_speculators else 16)
    from_anchor = _samples_from_anchor(reading, block_size, dspark)
    if (drafts := block_size - (not from_anchor)) < 1:
        raise config.error("block_size 1 leaves no slot to draft in")
    if (mask := config.count("mask_token_id")) >= config.size("vocab_size"):
        raise config.error(f"mask_token_id {mask} is outside the vocabulary")
    rank = config.count("markov_rank", 256) if dspark else 0
    reading.notes.append(
        f"{'DSpark' if rank else name}, {drafts} drafts a block of {block_size}"
        + ("" if "block_size" in config else " (the format's default: no block_size is stated)")
    )

    layers = _layers(reading)
    windows = [getattr(layer.attention, "window", None) for layer in layers]
    if any(window and window < block_size for window in windows):
        raise config.error(f"a sliding_window below block_size {block_size} is not supported")
    backbone: dict[str, Any] = {
        "target_hidden": reading.target_hidden(),
        "layers": layers,
        "causal": _causal(reading, windows),
        "anchored_window": reading.is_speculators and any(windows),
        "taps": reading.choose_taps(*_taps(reading, layers)),
        "vocab": read_vocabulary(reading),
        "block_size": block_size,
        "mask_token_id": mask,
        "sample_from_anchor": from_anchor,
        "embedding_scale": config.number("input_embedding_scale", 1.0),
        "logit_scale": config.number("output_multiplier", 1.0),
        "logit_cap": config.number("final_logit_softcapping", 0.0) or None,
    }
    has_confidence = any(name.startswith("confidence_head.") for name in reading.tensors)
    confidence = config.flag("enable_confidence_head", has_confidence)
    if not rank:
        if confidence:
            raise config.error("a confidence head without a Markov head is not supported")
        return DFlashConfig(**backbone)
    config.choice("markov_head_type", "vanilla")
    return DSparkConfig(
        **backbone,
        markov_rank=rank,
        confidence_head=confidence,
        confidence_with_markov=config.flag("confidence_head_with_markov", True),
    )


def _samples_from_anchor(reading: Reading, block_size: int, dspark: bool) -> bool:
    """`speculators` trained DSpark with DFlash's alignment until it had a key for the choice."""
    config = reading.config
    from_anchor = config.flag("sample_from_anchor", dspark and not reading.is_speculators)
    config.choice("shift_label", from_anchor)
    if dspark and not from_anchor and speculators.suggested_drafts(config) >= block_size:
        raise config.error(
            f"speculative_tokens asks for the whole block of {block_size}, but without "
            "sample_from_anchor the first slot drafts nothing; correct one of the two"
        )
    return from_anchor


def spelling(reading: Reading) -> Spelling:
    names = _TORCHSPEC_NAMES if "context_proj.weight" in reading.tensors else {}
    renamed = {f"{ours}.weight": f"{theirs}.weight" for ours, theirs in names.items()}
    return lambda path: renamed.get(path, path)


def _layers(reading: Reading) -> tuple[LayerConfig, ...]:
    """As in vLLM, `use_swa` gives every layer a window, unless `layer_types` gives some one."""
    config, keys = reading.config, dict[str, Any]()
    if "swa_window_size" in config:
        keys["sliding_window"] = config.size("swa_window_size")
    if config.flag("use_swa"):
        keys["use_sliding_window"] = True
        if SLIDING not in config.texts("layer_types", ()):
            keys["layer_types"] = [SLIDING] * config.size("num_hidden_layers")
    return replace(reading, config=config.under(keys)).layers("qwen3")


def _causal(reading: Reading, windows: list[int | None]) -> tuple[bool, ...]:
    config = reading.config
    stated = {key: config.flag(key) for key in _CAUSAL if key in config}
    if len(set(stated.values())) > 1:
        raise config.error(f"{' and '.join(stated)} disagree")
    if stated:
        return (any(stated.values()),) * len(windows)
    forced = config.flag("use_swa") and SLIDING not in config.texts("layer_types", ())
    both_ways = forced or config.flag("sliding_window_non_causal")
    return tuple(bool(window) and not both_ways for window in windows)


def _taps(reading: Reading, layers: tuple[LayerConfig, ...]) -> tuple[list[int], str]:
    if reading.is_speculators:
        return list(reading.config.counts(_AUX_IDS)), _AUX_IDS
    if "target_layer_ids" in reading.config:
        return reading.layer_outputs("target_layer_ids"), "target_layer_ids + 1"
    # One tap for each of the drafter's layers, spread from layer 1 to the third from the end.
    config, depth = reading.config, reading.target.depth
    gaps = (config.size("num_target_layers") if TORCHSPEC_DEPTH in config else len(layers)) - 1
    ids = [round(1 + i * (depth - 4) / gaps) for i in range(gaps + 1)] if gaps else [depth // 2]
    return [layer + 1 for layer in ids], "DFlash's default"


def fits_zlab(config: DFlashConfig) -> bool:
    """Z Lab's format has no DSpark heads, reduced vocabulary or other alignment."""
    others = (config.vocab.draft_size, config.sample_from_anchor, config.anchored_window)
    return not (isinstance(config, DSparkConfig) or any(others))


def write_zlab(
    config: DFlashConfig, decoder: dict[str, Any], target: TargetConfig
) -> dict[str, Any]:
    depth = target.depth
    keys = decoder | {
        "architectures": ["DFlashDraftModel"],
        "block_size": config.block_size,
        "num_target_layers": depth,
        "tie_word_embeddings": False,
        "dflash_config": {
            "target_layer_ids": [tap % (depth + 1) - 1 for tap in config.taps],
            "mask_token_id": config.mask_token_id,
            "input_embedding_scale": config.embedding_scale,
            "output_multiplier": config.logit_scale,
            "final_logit_softcapping": config.logit_cap,
        },
    }
    if config.causal != _sliding(config):
        keys["is_causal"] = config.causal[0]
    return keys


def write_speculators(
    config: DFlashConfig, decoder: dict[str, Any], target: TargetConfig, name: str | None
) -> dict[str, Any]:
    method = {DSparkConfig: "dspark", DFlash2Config: "dflash2"}.get(type(config), "dflash")
    drafts = config.block_size - (not config.sample_from_anchor)
    if any(_sliding(config)) and not any(config.causal):
        decoder = decoder | {"is_causal": False}  # all that vLLM and SGLang heed in a DSpark
    elif method != "dspark" and len(set(config.causal)) > 1:
        warnings.warn(_MIXED, stacklevel=5)
    keys = speculators.envelope(method, decoder, drafts, target, name) | {
        _AUX_IDS: [tap % (target.depth + 1) for tap in config.taps],
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
        # If this is false, vLLM makes even a layer without a window causal.
        "sliding_window_non_causal": not any(config.causal),
    }
    if isinstance(config, DSparkConfig):
        keys["markov_rank"], keys["markov_head_type"] = config.markov_rank, "vanilla"
        keys["enable_confidence_head"] = config.confidence_head
        keys["confidence_head_with_markov"] = config.confidence_with_markov
    return keys


def _sliding(config: DFlashConfig) -> tuple[bool, ...]:
    return tuple(bool(getattr(layer.attention, "window", None)) for layer in config.layers)
