"""EAGLE-3 in the original/SpecForge, speculators, DeepSpec and MLA formats."""

from dataclasses import replace
from typing import Any

from specdec.checkpoints import speculators
from specdec.checkpoints.reading import EAGLE_IDS, Reading
from specdec.checkpoints.vocabulary import read_vocabulary
from specdec.checkpoints.weights import Spelling
from specdec.drafters.eagle3 import Eagle3Config
from specdec.errors import CheckpointError
from specdec.families.keys import mla
from specdec.families.registry import DECODERS
from specdec.families.target import TargetConfig
from specdec.layers.config import GQAConfig, LayerConfig, MLAConfig

FAMILIES = ("llama", "qwen3")

_SUGGESTED_DRAFTS = 5  # The format asks for a number, for other engines to start from.
_SHORT_IDS = EAGLE_IDS.removeprefix("eagle_")
_TAP_COUNTS = ("num_aux_hidden_states", "num_aux_layers")
_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
# Switches of NVIDIA's and vLLM's variants, at the values that mean plain EAGLE-3.
_PLAIN = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
    "next_layer_regular": True,
    "logit_scale": 1.0,
}
KEYS = {*_FLAGS, *_PLAIN, *_TAP_COUNTS, EAGLE_IDS, _SHORT_IDS}
KEYS |= {"target_layer_ids", "parallel_draft_config", "bias"}  # a bias shows as a tensor


def read(reading: Reading, name: str = "EAGLE-3") -> Eagle3Config:
    config = reading.config
    for key, value in _PLAIN.items():
        config.choice(key, value)
    config.section("parallel_draft_config").choice("parallel_draft_step", 1)
    flags = {flag: config.flag(flag) for flag in _FLAGS}
    reading.notes.append(", ".join([name, *filter(flags.get, flags)]))
    if flags["norm_output"] and not reading.is_speculators:
        reading.notes.append("reads norm_output as vLLM does: the normed state is fed back")
    taps = reading.choose_taps(*_taps(reading))
    for key in _TAP_COUNTS:
        if config.size(key, len(taps)) != len(taps):
            raise config.error(f"{key} is {config.size(key)}, but there are {len(taps)} taps")
    return Eagle3Config(
        target_hidden=reading.target_hidden(),
        layers=_layers(reading),
        taps=taps,
        vocab=read_vocabulary(reading),
        **flags,
    )


def _layers(reading: Reading) -> tuple[LayerConfig, ...]:
    config = reading.config
    if reading.is_speculators:
        return reading.layers(config.choice("model_type", "qwen3", *DECODERS))
    # These configs are copies of the target's: its depth and experts say nothing of the drafter.
    count, names = config.size("num_hidden_layers"), reading.tensors
    lone = count == reading.target.depth and not any(x.startswith("layers.1.") for x in names)
    if lone or _has_midlayer(reading):
        count, config = 1, config.under({"num_hidden_layers": 1})
    if len(config.texts("layer_types", ())) > count:
        config = config.under({"layer_types": None})
    if "Deepseek" in reading.architecture:
        dense = mla.with_one_epsilon(config).under({"mlp_layer_types": ["dense"] * count})
        return replace(reading, config=dense).layers("deepseek_v3")
    reading = replace(reading, config=config)
    # Elsewhere model_type may be the target's; the original format has no q/k norm even for Qwen3.
    return reading.layers("qwen3" if reading.architecture == "Qwen3Eagle3Model" else "llama")


def _taps(reading: Reading) -> tuple[list[int], str]:
    config, depth = reading.config, reading.target.depth
    if "target_layer_ids" in config:
        return reading.layer_outputs("target_layer_ids"), "target_layer_ids + 1"
    stated = {key: list(config.counts(key)) for key in (_SHORT_IDS, EAGLE_IDS) if key in config}
    if len(stated) == 2 and stated[_SHORT_IDS] != stated[EAGLE_IDS]:
        raise config.error(f"{_SHORT_IDS} and {EAGLE_IDS} disagree")
    # Trainers write eagle_config and count layer outputs; vLLM reads the outer keys as inputs.
    nested = list(config.section("eagle_config").counts(EAGLE_IDS, (), least=-1))
    outputs = [layer + 1 for layer in nested]
    for key, ids in stated.items():
        if nested and ids not in (nested, outputs):
            raise config.error(f"{key} and eagle_config.{EAGLE_IDS} disagree")
        return ids, key
    if not nested:
        # Under three layers, the last default would be negative, which is not a tap.
        return [2, depth // 2, max(depth - 3, 0)], "EAGLE-3's default"
    if max(nested) == depth:
        return nested, f"eagle_config's ids, which cannot be outputs: there is no layer {depth}"
    return outputs, "eagle_config's ids + 1, as trainers count; pass taps to override"


def _has_midlayer(reading: Reading) -> bool:
    return any(name.startswith("midlayer.") for name in reading.tensors)


def as_midlayer(path: str) -> str:
    return path.replace("layers.0.", "midlayer.")


def spelling(reading: Reading) -> Spelling:
    return as_midlayer if _has_midlayer(reading) else str


def write_speculators(
    config: Eagle3Config,
    decoder: dict[str, Any],
    target: TargetConfig,
    name: str | None,
    method: str = "eagle3",
    drafts: int = _SUGGESTED_DRAFTS,
) -> dict[str, Any]:
    counted = decoder | {_TAP_COUNTS[0]: len(config.taps)}  # vLLM looks here, or assumes three
    keys = speculators.envelope(method, counted, drafts, target, name)
    keys[EAGLE_IDS] = [tap % (target.depth + 1) for tap in config.taps]
    return keys | {flag: getattr(config, flag) for flag in _FLAGS}


def fits_specforge(config: Eagle3Config) -> bool:
    """SGLang builds one plain Llama layer, and ignores what it has no place for."""
    attention = config.layers[0].attention
    if len(config.layers) > 1 or config.norm_before_residual:
        return False
    if not isinstance(attention, GQAConfig) or attention.gated or attention.sinks:
        return False
    return not (attention.qk_norm or attention.qkv_bias or attention.window)


def write_specforge(
    config: Eagle3Config, decoder: dict[str, Any], target: TargetConfig
) -> dict[str, Any]:
    """vLLM reads the outer ids, and SGLang those in `eagle_config`."""
    ids = [tap % (target.depth + 1) for tap in config.taps]
    nested = [tap - 1 for tap in ids]
    # For a target with MLA, SGLang adds the 1 only if the first id is 1.
    if isinstance(target.mtp_layer.attention, MLAConfig) and ids[0] != 2:
        if ids[0] == 1:
            raise CheckpointError("SGLang cannot tap a target with MLA first after layer 1")
        nested = ids
    return decoder | {
        "architectures": ["LlamaForCausalLMEagle3"],
        EAGLE_IDS: ids,
        "eagle_config": {EAGLE_IDS: nested, "use_aux_hidden_state": True},
        "target_hidden_size": target.hidden,
        "tie_word_embeddings": False,
        **{flag: True for flag in _FLAGS if getattr(config, flag)},
    }
