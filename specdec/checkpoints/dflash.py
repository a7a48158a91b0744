"""DFlash and DSpark in the z-lab, SpecForge, DeepSpec and speculators layouts."""

from dataclasses import replace
from typing import Any

from specdec.checkpoints import speculators
from specdec.checkpoints.reading import Reading
from specdec.checkpoints.vocabulary import read_vocabulary
from specdec.drafters.dflash import DFlashConfig
from specdec.drafters.dspark import DSparkConfig
from specdec.families.keys.gqa import SLIDING
from specdec.families.target import TargetConfig
from specdec.layers.config import LayerConfig

FAMILIES = ("qwen3",)

_AUX_IDS = "aux_hidden_state_layer_ids"


def read(reading: Reading, *, dspark: bool = False) -> DFlashConfig:
    config = reading.config
    config.choice("pure_draft_prefix_len", 0)
    if not dspark:
        config.choice("shift_label", False)
    from_anchor = config.flag("sample_from_anchor", dspark)
    block_size = config.size("block_size", 8 if reading.is_speculators else 16)
    if (drafts := block_size - (not from_anchor)) < 1:
        raise config.error("block_size 1 leaves no slot to draft in")
    if (mask := config.count("mask_token_id")) >= config.size("vocab_size"):
        raise config.error(f"mask_token_id {mask} is outside the vocabulary")
    rank = config.count("markov_rank", 256) if dspark else 0
    reading.notes.append(
        f"{'DSpark' if rank else 'DFlash'}, {drafts} drafts a block of {block_size}"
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
    if key := next((key for key in ("is_causal", "causal") if key in config), None):
        return (config.flag(key),) * len(windows)
    forced = config.flag("use_swa") and SLIDING not in config.texts("layer_types", ())
    both_ways = forced or config.flag("sliding_window_non_causal")
    return tuple(bool(window) and not both_ways for window in windows)


def _taps(reading: Reading, layers: tuple[LayerConfig, ...]) -> tuple[list[int], str]:
    if reading.is_speculators:
        return list(reading.config.counts(_AUX_IDS)), _AUX_IDS
    if "target_layer_ids" in reading.config:
        return reading.layer_outputs("target_layer_ids"), "target_layer_ids + 1"
    # One tap for each of the drafter's layers, spread from layer 1 to the third from the end.
    depth, gaps = reading.target.depth, len(layers) - 1
    ids = [round(1 + i * (depth - 4) / gaps) for i in range(gaps + 1)] if gaps else [depth // 2]
    return [layer + 1 for layer in ids], "DFlash's default"


def fits_zlab(config: DFlashConfig) -> bool:
    """Z Lab's layout has no DSpark heads, reduced vocabulary or other alignment."""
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
    method = "dspark" if isinstance(config, DSparkConfig) else "dflash"
    drafts = config.block_size - (not config.sample_from_anchor)
    keys = speculators.envelope(method, decoder, drafts, target, name) | {
        _AUX_IDS: [tap % (target.depth + 1) for tap in config.taps],
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        "sample_from_anchor": config.sample_from_anchor,
        "sliding_window_non_causal": any(_sliding(config)) and not any(config.causal),
    }
    if isinstance(config, DSparkConfig):
        keys["markov_rank"], keys["markov_head_type"] = config.markov_rank, "vanilla"
        keys["enable_confidence_head"] = config.confidence_head
        keys["confidence_head_with_markov"] = config.confidence_with_markov
    return keys


def _sliding(config: DFlashConfig) -> tuple[bool, ...]:
    return tuple(bool(getattr(layer.attention, "window", None)) for layer in config.layers)
