"""Loads a drafter of any method, for a given target."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from specdec.checkpoints import eagle3
from specdec.checkpoints.folder import read_config
from specdec.checkpoints.methods import identify, read_method
from specdec.checkpoints.reading import Reading, flattened
from specdec.checkpoints.source import Source, resolve
from specdec.checkpoints.target import load_target
from specdec.checkpoints.tensors import read_tensors
from specdec.checkpoints.weights import Place, fill
from specdec.drafters.base import Drafter
from specdec.drafters.dflash import DFlash, DFlashConfig
from specdec.drafters.dspark import DSpark, DSparkConfig
from specdec.drafters.eagle import Eagle, EagleConfig
from specdec.drafters.eagle3 import Eagle3, Eagle3Config
from specdec.drafters.model import ModelDrafter
from specdec.drafters.mtp import MTP, MTPConfig
from specdec.families.target import Target

_CLASSES: dict[type, Any] = {
    EagleConfig: Eagle,
    Eagle3Config: Eagle3,
    DFlashConfig: DFlash,
    DSparkConfig: DSpark,
    MTPConfig: MTP,
}
# `speculators` computes its training labels with these, and some of its files keep them.
_TARGETS_COPIES = {"verifier_norm.weight", "verifier_lm_head.weight"}


def load_drafter(
    source: Source,
    target: Target,
    *,
    place: Place | None = None,
    taps: Sequence[int] | None = None,
) -> tuple[Drafter, list[str]]:
    """Loads EAGLE, EAGLE-3, DFlash, DSpark, an MTP head or a small model, in the target's type.

    Args:
        source: A Hub id or a folder.
        target: The model to draft for.
        place: As in `load_target`.
        taps: Overrides the checkpoint's: j is the stream after j layers, -1 the normed end.

    Returns:
        The drafter, and notes on what it borrows and taps and on what the loader chose.

    Raises:
        CheckpointError: The checkpoint is missing, damaged, unsupported or for another target.
    """
    folder = resolve(source)
    config = flattened(read_config(folder))
    chosen = None if taps is None else tuple(taps)
    tensors = read_tensors(folder, config, lambda name: name not in _TARGETS_COPIES)
    reading = Reading(config, tensors, target.config, chosen)
    method = identify(reading)
    if taps is not None and method in ("eagle", "mtp", "model"):
        raise config.error("taps can be chosen only for EAGLE-3, DFlash and DSpark")
    if method == "model":
        return _small_model(folder, reading, target, place)

    settings = read_method(reading, method)
    verifier = config.section("speculators_config").section("verifier")
    if name := verifier.text("name_or_path", config.text("target_model_name_or_path", "")):
        reading.notes.append(f"was trained for {name}")
    build = partial(_CLASSES[type(settings)], settings, dtype=target.dtype)
    spelling = partial(eagle3.spelling, reading) if method == "eagle3" else str
    return fill(build, reading.tensors, where=folder, place=place, spelling=spelling), reading.notes


def _small_model(
    folder: Path, reading: Reading, target: Target, place: Place | None
) -> tuple[Drafter, list[str]]:
    size, target_size = reading.config.size("vocab_size"), target.config.vocab_size
    # Sizes of one family pad the same vocabulary to slightly different lengths.
    if abs(size - target_size) > target_size // 100:
        reading.expect("vocabulary size", size, target_size)
    model = load_target(folder, dtype=target.dtype, place=place)
    notes = [f"a {model.config.depth}-layer {model.config.family} model, which borrows nothing"]
    if size != target_size:
        notes.append(f"drafts from the {min(size, target_size)} token ids that both models have")
    return ModelDrafter(model), notes
