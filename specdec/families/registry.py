"""The families by `model_type`: every module of this package that has a `FAMILY`."""

import importlib
import json
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specdec.families.decoder import DecoderFamily, undescribed
from specdec.families.family import Family
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.layers import Layers
from specdec.families.target import TargetConfig
from specdec.layers.config import LayerConfig

FAMILIES: dict[str, Family] = {
    name: module.FAMILY
    for _, name, _ in pkgutil.iter_modules([Path(__file__).parent.as_posix()])
    if hasattr(module := importlib.import_module(f"{__package__}.{name}"), "FAMILY")
}
DECODERS = {name: one for name, one in FAMILIES.items() if isinstance(one, DecoderFamily)}
"""Those whose layers a drafter can have too."""
MODEL_TYPES = {
    stated: name for name, one in FAMILIES.items() for stated in (name, *one.aliases, *one.wrappers)
}
"""The family of each `model_type` that loads."""


def family_name(config: JsonConfig) -> str:
    stated = config.text("model_type")
    if stated not in MODEL_TYPES:
        raise config.error(
            f"model_type = {json.dumps(stated)} is not supported (only {', '.join(MODEL_TYPES)}); "
            "any other model can be written as a Target, as docs/targets.md shows"
        )
    return MODEL_TYPES[stated]


def read_target(config: JsonConfig, *, tied: bool, eos_ids: tuple[int, ...]) -> TargetConfig:
    name, size = family_name(config), config.size("vocab_size")
    config = config.over(FAMILIES[name].defaults)
    return FAMILIES[name].read(config, family=name, vocab_size=size, eos_ids=eos_ids, tied=tied)


def read_layers(config: JsonConfig, name: str) -> Layers:
    family = DECODERS[config.under({"model_type": name}).choice("model_type", *DECODERS)]
    return family.layers(config.over(family.defaults))


def write_layers(layers: Sequence[LayerConfig], *names: str) -> dict[str, Any]:
    """The keys of the first of these families that reads back as exactly these layers."""
    for name in names:
        if DECODERS[name].describes(tuple(layers)):
            return {"model_type": name, **DECODERS[name].spell(tuple(layers))}
    raise undescribed(tuple(layers), *names)
