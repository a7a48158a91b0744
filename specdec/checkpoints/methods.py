"""Tells which method a drafter's checkpoint holds, and reads its config accordingly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from specdec.checkpoints import dflash, eagle, eagle3, mtp
from specdec.checkpoints.reading import Reading
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import FAMILIES

_READERS: dict[str, Callable[[Reading], Any]] = {
    "eagle": eagle.read,
    "eagle3": eagle3.read,
    "dflash": dflash.read,
    "dspark": partial(dflash.read, dspark=True),
    "mtp": mtp.read,
}
_ARCHITECTURES = {
    "EagleLlamaForCausalLM": "eagle",
    "LlamaForCausalLMEagle": "eagle",
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Qwen3Eagle3Model": "eagle3",
    "Eagle3DeepseekV2ForCausalLM": "eagle3",
    "Eagle3DeepseekV3ForCausalLM": "eagle3",
    "DFlashDraftModel": "dflash",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
    mtp.ARCHITECTURE: "mtp",
}
# Each variant's marks: an architecture, a type in the config, or a tensor's first name.
_UNSUPPORTED = {
    "P-EAGLE": {"PEagleDraftModel", "peagle", "mask_hidden"},
    "DFlash 2": {"DFlash2DraftModel", "dflash2", "candidate_selector"},
    "Domino": {"DominoDraftModel", "domino"},
    "DFly": {"DFlyDraftModel", "dfly"},
    "DSpark with MLA": {"K3DSparkModel", "context_proj"},
}
_BLOCK_KEYS = {"version", "target_family", "target_layers", "borrows_head", "family", "taps"}
EXTRAS: dict[str, Callable[[JsonConfig, str], Any]] = {
    "causal": JsonConfig.flags,
    "anchored_window": JsonConfig.flag,
    "embedding_scale": JsonConfig.number,
    "logit_scale": JsonConfig.number,
    "logit_cap": JsonConfig.number,
    "min_survival": JsonConfig.number,
}
"""Fields that a published layout may have no key for; the `specdec` block then holds them."""


def identify(reading: Reading) -> str:
    """A key of `_READERS`, or "model" for a plain language model."""
    config, architecture = reading.config, reading.architecture
    roots = {name.partition(".")[0] for name in reading.tensors}
    kind, projector = config.text("speculators_model_type", ""), config.text("projector_type", "")
    for variant, marks in _UNSUPPORTED.items():
        if marks & {architecture, kind, projector, *roots}:
            raise config.error(f"{variant} drafters are not supported")
    if "spec_config" in config:
        raise config.error("drafters described by a spec_config block are not supported")
    if kind:
        return config.choice("speculators_model_type", "eagle3", "dflash", "dspark")
    if projector:
        return config.choice("projector_type", "dspark")
    if architecture in _ARCHITECTURES:
        return _ARCHITECTURES[architecture]
    if architecture and architecture not in {family.architecture for family in FAMILIES.values()}:
        raise config.error(f"the drafter architecture {architecture} is not supported")
    # The original EAGLEs call themselves plain language models.
    if "model" in roots or not roots & {"fc", "midlayer", "layers"}:
        return "model"
    is_third = "midlayer" in roots or "draft_vocab_size" in config
    return "eagle3" if is_third or "layers.0.hidden_norm.weight" in reading.tensors else "eagle"


def read_method(reading: Reading, method: str) -> Any:
    """The drafter's config dataclass."""
    ours, target = reading.config.section("specdec"), reading.target
    if unknown := ours.values.keys() - _BLOCK_KEYS - EXTRAS.keys():
        raise ours.error(f"the specdec block has the unknown key {min(unknown)}")
    depth = target.depth
    reading.expect("family", ours.text("target_family", target.family), target.family)
    reading.expect("number of layers", ours.size("target_layers", depth), depth)
    if reading.taps is None and "taps" in ours:
        reading.taps = ours.counts("taps", least=-1)
    config = _READERS[method](reading)
    extras = {key: read(ours, key) for key, read in EXTRAS.items() if key in ours}
    if foreign := [key for key in extras if not hasattr(config, key)]:
        raise ours.error(f"specdec.{foreign[0]} means nothing to {method}")
    return replace(config, **extras)
