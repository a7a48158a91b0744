"""MTP layers: inside a target's checkpoint, or on their own in specdec's format."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from specdec.checkpoints.folder import read_config
from specdec.checkpoints.reading import Reading
from specdec.checkpoints.source import Source, find
from specdec.checkpoints.tensors import read_tensors, same, tensor_names
from specdec.checkpoints.vocabulary import EMBEDDING, HEAD, borrowing_notes, read_vocabulary
from specdec.checkpoints.weights import Place, Spelling, fill, named_tensors
from specdec.drafters.head import VocabConfig
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.errors import CheckpointError
from specdec.families.keys.json_config import JsonConfig
from specdec.families.registry import FAMILIES, family_name, read_layers
from specdec.families.target import Target, TargetConfig

ARCHITECTURE = "SpecdecMTP"
INDEX_SHARE = "index_share_for_mtp_iteration"
KEYS = {"num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", INDEX_SHARE}

_TAP = "taps the target after the final norm"
_RENAMED = {"norm.weight": "shared_head.norm.weight", HEAD: "shared_head.head.weight"}
_RENAMED_APART = {
    "layer": "layers.0",
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
}
_APART = "mtp."


def layer_count(config: JsonConfig) -> int:
    """How many layers after the model's own are MTP's. DeepSeek-V3's config class assumes one."""
    assumed = int(config.text("model_type", "") == "deepseek_v3")
    return config.count("num_nextn_predict_layers", config.count("num_mtp_layers", assumed))


def has_mtp(source: Source) -> bool:
    """Whether a target's checkpoint holds MTP weights, whatever its config claims.

    >>> import tempfile
    >>> from specdec.checkpoints import save_target
    >>> from specdec.testing import tiny_target
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     has_mtp(save_target(tiny_target(), folder))
    False
    """
    folder = find(source).fetch_weights()
    names, config = tensor_names(folder), read_config(folder)
    if _is_apart(config.text("model_type", "")):
        return any(name.startswith(_APART) for name in names)
    return is_among(names, config.count("num_hidden_layers", -1))


def is_among(names: Iterable[str], depth: int) -> bool:
    """Tells an MTP layer from an ordinary one that a shortened config leaves out."""
    marks = tuple(_prefix(depth) + part for part in ("eh_proj.", "enorm.", "hnorm."))
    return any(name.startswith(marks) for name in names)


def load_mtp(
    source: Source, target: Target, *, place: Place | None = None
) -> tuple[MTP, list[str]]:
    """Loads the MTP layer inside the checkpoint that `target` came from.

    Returns:
        The drafter, and notes on what it borrows and taps.

    >>> import tempfile
    >>> from specdec.checkpoints import save_target
    >>> from specdec.testing import tiny_drafter, tiny_target
    >>> target = tiny_target()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     load_mtp(save_target(target, folder, mtp=tiny_drafter("mtp", target)), target)[1][0]
    "MTP, from layer 2 of the target's checkpoint"
    """
    folder = find(source).fetch_weights()
    config, model = read_config(folder), target.config
    spelling = _spelling(model)
    if not has_mtp(folder):
        raise CheckpointError(
            f"{folder} has no MTP weights (no {spelling('eh_proj')}); choose another drafter"
        )
    if read_layers(config, family_name(config)) != model.layer_settings:
        raise config.error("this MTP layer was made for another target: the layers differ")
    own = re.compile(re.escape(spelling("")) + r"(?!layers\.[1-9])")  # of several, the first
    tensors = read_tensors(folder, config, lambda name: bool(own.match(name)))

    # DeepSeek stores the target's embedding and head again: gigabytes that need not be loaded.
    ends = read_tensors(folder, config, lambda name: name in (f"model.{EMBEDDING}", HEAD))
    for name in map(spelling, (EMBEDDING, HEAD)):
        original = HEAD if name == spelling(HEAD) and HEAD in ends else f"model.{EMBEDDING}"
        if name in tensors and original in ends and same(tensors[name], ends[original]):
            del tensors[name]
    vocab = VocabConfig(
        size=model.vocab_size,
        own_embedding=spelling(EMBEDDING) in tensors,
        own_head=spelling(HEAD) in tensors,
    )
    where = f"the {_APART}* tensors" if _is_apart(model.family) else f"layer {model.depth}"
    notes = [f"MTP, from {where} of the target's checkpoint", _TAP, *borrowing_notes(vocab)]
    if (count := config.count("mtp_num_hidden_layers", layer_count(config))) > 1:
        notes.append(f"applies the first of {count} MTP layers at every depth")
    mtp = MTPConfig(layer=model.mtp_layer, vocab=vocab, index_share=config.flag(INDEX_SHARE))
    if mtp.seed_size:
        notes.append("trained to choose its keys once a round (IndexShare)")
    build = partial(MTP, mtp, dtype=target.dtype)
    return fill(build, tensors, where=folder, place=place, spelling=spelling), notes


def read(reading: Reading) -> MTPConfig:
    """A layer saved on its own. Its tensors are named as the module's attributes are."""
    reading.notes += ["MTP", _TAP]
    reading.config.choice("num_hidden_layers", 1)
    reading.expect("hidden size", reading.config.size("hidden_size"), reading.target.hidden)
    (layer,) = reading.layers(family_name(reading.config))
    share = reading.config.flag(INDEX_SHARE)
    return MTPConfig(layer=layer, vocab=read_vocabulary(reading), index_share=share)


def write(decoder: dict[str, Any]) -> dict[str, Any]:
    return decoder | {"architectures": [ARCHITECTURE]}


def sharing_keys(mtp: MTPConfig) -> dict[str, Any]:
    return {INDEX_SHARE: True} if mtp.index_share else {}


def keys_inside(mtp: MTP | None, model: TargetConfig) -> dict[str, Any]:
    """What a target's config says of the layer that is saved with it, if one is."""
    count = "mtp_num_hidden_layers" if _is_apart(model.family) else "num_nextn_predict_layers"
    return {count: 0} if mtp is None else {count: 1} | sharing_keys(mtp.config)


def tensors_inside(mtp: MTP, target: Target) -> dict[str, np.ndarray]:
    """The layer's tensors, named as in the target's checkpoint."""
    if mtp.config.layer != target.config.mtp_layer or mtp.d2t is not None:
        raise CheckpointError(
            "an MTP layer inside a checkpoint must be shaped like the target's last layer and "
            "score the whole vocabulary; save this one on its own, with save_drafter"
        )
    return named_tensors(mtp, spelling=_spelling(target.config))


def _prefix(depth: int) -> str:
    return f"model.layers.{depth}."


def _is_apart(family: str) -> bool:
    return family in FAMILIES and FAMILIES[family].mtp_apart


def _spelling(model: TargetConfig) -> Spelling:
    def apart(path: str) -> str:
        module, dot, rest = path.partition(".")
        return _APART + _RENAMED_APART.get(module, module) + dot + rest

    def as_a_layer(path: str) -> str:
        return _prefix(model.depth) + _RENAMED.get(path, path.removeprefix("layer."))

    return apart if _is_apart(model.family) else as_a_layer
