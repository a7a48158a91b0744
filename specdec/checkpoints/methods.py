"""Tells which method a drafter's checkpoint holds, and reads its config accordingly."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from specdec.checkpoints import (
    assistant,
    dflash,
    dflash2,
    eagle,
    eagle3,
    mtp,
    own,
    peagle,
    speculators,
)
from specdec.checkpoints.reading import SECTIONS, TORCHSPEC_DEPTH, Reading
from specdec.checkpoints.weights import Spelling
from specdec.drafters.assistant import Assistant, AssistantConfig
from specdec.drafters.dflash import DFlash, DFlashConfig
from specdec.drafters.dflash2 import DFlash2, DFlash2Config
from specdec.drafters.dspark import DSpark, DSparkConfig
from specdec.drafters.eagle import Eagle, EagleConfig
from specdec.drafters.eagle3 import Eagle3, Eagle3Config
from specdec.drafters.lookup import MOST_MATCHED
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.drafters.peagle import PEagle, PEagleConfig
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.unknown import check_keys
from specdec.families.registry import DECODERS, FAMILIES

CLASSES: dict[type, Any] = {
    EagleConfig: Eagle,
    Eagle3Config: Eagle3,
    PEagleConfig: PEagle,
    DFlashConfig: DFlash,
    DFlash2Config: DFlash2,
    DSparkConfig: DSpark,
    MTPConfig: MTP,
    AssistantConfig: Assistant,
}
_READERS: dict[str, Callable[[Reading], Any]] = {
    "eagle": eagle.read,
    "eagle3": eagle3.read,
    "peagle": peagle.read,
    "dflash": dflash.read,
    "dflash2": dflash2.read,
    "dspark": partial(dflash.read, dspark=True),
    "mtp": mtp.read,
    "assistant": assistant.read,
}
_KEYS = {
    "eagle": eagle.KEYS,
    "eagle3": eagle3.KEYS,
    "peagle": peagle.KEYS,
    "dflash": dflash.KEYS,
    "dflash2": dflash2.KEYS,
    "dspark": dflash.KEYS,
    "assistant": assistant.KEYS,
}
# Trainers start from a copy of the target's config, so any decoder's keys may be there.
_SHARED_KEYS = {
    *(key for family in DECODERS.values() for key in family.keys),
    *mtp.KEYS,
    *SECTIONS,
    *("vocab_size", "draft_vocab_size", "tie_word_embeddings", "quantization_config"),
    *("target_hidden_size", "target_model_type", "num_target_layers", TORCHSPEC_DEPTH),
    *("speculators_model_type", "speculators_config", "has_no_defaults_at_init"),
}
_DRAFTING = re.compile(
    "anchor|mask|shift|block|layer|head|hidden|embed|fusion|draft|pard|ptd|spark"
)
"""Words in the keys by which variants change what a drafter is fed, or how its slots line up."""
_ARCHITECTURES = {
    "EagleLlamaForCausalLM": "eagle",
    "LlamaForCausalLMEagle": "eagle",
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Qwen3Eagle3Model": "eagle3",
    "Eagle3DeepseekV2ForCausalLM": "eagle3",
    "Eagle3DeepseekV3ForCausalLM": "eagle3",
    "DFlashDraftModel": "dflash",
    "QwenDFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "PEagleDraftModel": "peagle",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
    **dict.fromkeys(assistant.ARCHITECTURES, "assistant"),
    mtp.ARCHITECTURE: "mtp",
    own.ARCHITECTURE: "own",
}
# Each variant's marks: an architecture, a type in the config, or a tensor's first name.
_UNSUPPORTED = {
    "Domino": {"DominoDraftModel", "domino"},
    "DFly": {"DFlyDraftModel", "dfly"},
    "DSpark with MLA": {"K3DSparkModel"},
}
_BLOCK_KEYS = {"version", "target_family", "target_layers", "borrows_head", "family", "taps"}
EXTRAS: dict[str, Callable[[JsonConfig, str], Any]] = {
    "causal": JsonConfig.flags,
    "anchored_window": JsonConfig.flag,
    "embedding_scale": JsonConfig.number,
    "logit_scale": JsonConfig.number,
    "logit_cap": JsonConfig.number,
    "min_survival": JsonConfig.number,
    "lookup": JsonConfig.size,
}
"""Fields that a published format may have no key for; the `specdec` block then holds them."""


def identify(reading: Reading) -> str:
    """A key of `_READERS`, "own" for a user's class, or "model" for a plain language model."""
    config, architecture = reading.config, reading.architecture
    roots = {name.partition(".")[0] for name in reading.tensors}
    kind, projector = config.text("speculators_model_type", ""), config.text("projector_type", "")
    for variant, marks in _UNSUPPORTED.items():
        if marks & {architecture, kind, projector, *roots}:
            raise config.error(f"{variant} drafters are not supported")
    if "spec_config" in config:
        raise config.error("drafters described by a spec_config block are not supported")
    if kind:
        return config.choice("speculators_model_type", *speculators.ARCHITECTURES)
    if projector:
        return config.choice("projector_type", "dspark")
    if _ARCHITECTURES.get(architecture) == "eagle3" and any(x in config for x in peagle.MASK_IDS):
        return "peagle"
    if architecture in _ARCHITECTURES:
        return _ARCHITECTURES[architecture]
    if architecture and architecture not in {family.architecture for family in FAMILIES.values()}:
        raise config.error(f"the drafter architecture {architecture} is not supported")
    # The original EAGLEs call themselves plain language models.
    if "draft_vocab_size" in config:
        return "eagle3"
    if "model" in roots or not roots & {"fc", "midlayer", "layers"}:
        return "model"
    is_third = "midlayer" in roots or "layers.0.hidden_norm.weight" in reading.tensors
    return "eagle3" if is_third else "eagle"


def spelling(reading: Reading, method: str) -> Spelling:
    formats = {"eagle3": eagle3, "peagle": eagle3, "dflash2": dflash2, "assistant": assistant}
    return formats.get(method, dflash).spelling(reading)


def check_target(reading: Reading) -> None:
    """Compares the target with what an export recorded of its own."""
    ours, target = reading.config.section("specdec"), reading.target
    if unknown := ours.values.keys() - _BLOCK_KEYS - EXTRAS.keys():
        raise ours.error(f"the specdec block has the unknown key {min(unknown)}")
    reading.expect("family", ours.text("target_family", target.family), target.family)
    reading.expect("number of layers", ours.size("target_layers", target.depth), target.depth)


def read_method(reading: Reading, method: str) -> Any:
    """The drafter's config dataclass."""
    check_target(reading)
    stated, ours = reading.config, reading.config.section("specdec")
    if reading.taps is None and "taps" in ours:
        reading.taps = ours.counts("taps", least=-1)
    config = _READERS[method](reading)
    # A method's own section holds nothing but its switches.
    suspect = {*stated.section("eagle_config").values, *stated.section("dflash_config").values}
    suspect |= set(filter(_DRAFTING.search, stated.values))
    check_keys(stated, _SHARED_KEYS.union(_KEYS.get(method, ())), suspect)
    extras = {key: read(ours, key) for key, read in EXTRAS.items() if key in ours}
    known = vars(config).keys() - ({"lookup"} if method == "peagle" else set())
    if foreign := [key for key in extras if key not in known]:
        raise ours.error(f"specdec.{foreign[0]} means nothing to {method}")
    if extras.get("lookup", 0) > MOST_MATCHED:
        raise ours.error(f"specdec.lookup can be at most {MOST_MATCHED}")
    if "lookup" in extras:
        reading.notes.append(
            f"also copies what followed matches of up to {extras['lookup']} tokens"
        )
    return replace(config, **extras)
