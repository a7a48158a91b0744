"""EAGLE-3 in the original/SpecForge, speculators, DeepSpec and MLA layouts."""

from dataclasses import replace
from typing import Any

from specdec.checkpoints import speculators
from specdec.checkpoints.reading import Reading
from specdec.checkpoints.vocabulary import read_vocabulary
from specdec.drafters.eagle3 import Eagle3Config
from specdec.families.registry import DECODERS
from specdec.families.target import TargetConfig
from specdec.layers.config import LayerConfig

FAMILIES = ("llama", "qwen3")

_SUGGESTED_DRAFTS = 5  # The layout asks for a number, for other engines to start from.
_AUX_IDS = "eagle_aux_hidden_state_layer_ids"
_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
# Switches of NVIDIA's and vLLM's variants, at the values that mean plain EAGLE-3.
_PLAIN = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
    "logit_scale": 1.0,
}


def read(reading: Reading) -> Eagle3Config:
    config = reading.config
    for key, value in _PLAIN.items():
        config.choice(key, value)
    flags = {flag: config.flag(flag) for flag in _FLAGS}
    reading.notes.append(", ".join(["EAGLE-3", *filter(flags.get, flags)]))
    if flags["norm_output"] and not reading.is_speculators:
        reading.notes.append("reads norm_output as vLLM does: the normed state is fed back")
    return Eagle3Config(
        target_hidden=reading.target_hidden(),
        layers=_layers(reading),
        taps=reading.choose_taps(*_taps(reading)),
        vocab=read_vocabulary(reading),
        **flags,
    )


def _layers(reading: Reading) -> tuple[LayerConfig, ...]:
    config = reading.config
    if reading.is_speculators:
        return reading.layers(config.choice("model_type", "qwen3", *DECODERS))
    if "Deepseek" in reading.architecture:
        # These configs are copies of the target's, experts included, but the MLP is always dense.
        dense = {"mlp_layer_types": ["dense"] * config.size("num_hidden_layers")}
        return replace(reading, config=config.under(dense)).layers("deepseek_v3")
    # Elsewhere model_type may be the target's; the original layout has no q/k norm even for Qwen3.
    return reading.layers("qwen3" if reading.architecture == "Qwen3Eagle3Model" else "llama")


def _taps(reading: Reading) -> tuple[list[int], str]:
    config, depth = reading.config, reading.target.depth
    if "target_layer_ids" in config:
        return reading.layer_outputs("target_layer_ids"), "target_layer_ids + 1"
    if (short := _AUX_IDS.removeprefix("eagle_")) in config:
        if config.counts(_AUX_IDS, config.counts(short)) != config.counts(short):
            raise config.error(f"{short} and {_AUX_IDS} disagree")
        return list(config.counts(short)), short
    if _AUX_IDS not in config:
        # Under three layers, the last default would be negative, which is not a tap.
        return [2, depth // 2, max(depth - 3, 0)], "EAGLE-3's default"
    ids = list(config.counts(_AUX_IDS))
    if _AUX_IDS not in config.section("eagle_config") or "Deepseek" in reading.architecture:
        return ids, _AUX_IDS
    # SpecForge counts layer outputs and vLLM layer inputs. Their usual first taps, 1 and 2,
    # are the only way to tell them apart.
    shift = int(ids[:1] == [1])
    reason = f"eagle_config's ids + {shift}; trainers differ here, so pass taps to override"
    return [tap + shift for tap in ids], reason


def spelling(reading: Reading, path: str) -> str:
    original = any(name.startswith("midlayer.") for name in reading.tensors)
    return path.replace("layers.0.", "midlayer.") if original else path


def write(
    config: Eagle3Config, decoder: dict[str, Any], target: TargetConfig, name: str | None
) -> dict[str, Any]:
    keys = speculators.envelope("eagle3", decoder, _SUGGESTED_DRAFTS, target, name)
    keys[_AUX_IDS] = [tap % (target.depth + 1) for tap in config.taps]
    return keys | {flag: getattr(config, flag) for flag in _FLAGS}
