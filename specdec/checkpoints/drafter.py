"""Loads a drafter of any method, for a given target."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from specdec.checkpoints import own
from specdec.checkpoints.folder import read_config
from specdec.checkpoints.methods import CLASSES, check_target, identify, read_method, spelling
from specdec.checkpoints.reading import Reading, flattened
from specdec.checkpoints.source import Source, find
from specdec.checkpoints.target import load_target, read_target_config
from specdec.checkpoints.tensors import read_tensors
from specdec.checkpoints.weights import Place, fill
from specdec.drafters.base import Drafter
from specdec.drafters.model import ModelDrafter
from specdec.errors import CheckpointError
from specdec.families.target import Target, TargetConfig

# `speculators` computes its training labels with these, and some of its files keep them.
_TARGETS_COPIES = {"verifier_norm.weight", "verifier_lm_head.weight"}


def load_drafter(
    source: Source,
    target: Target,
    *,
    place: Place | None = None,
    taps: Sequence[int] | None = None,
    like: Drafter | None = None,
) -> tuple[Drafter, list[str]]:
    """Loads any EAGLE or DFlash, DSpark, an MTP head or a small model, in the target's type.

    Args:
        source: A folder, a Hub id, or `id@revision`.
        target: The model to draft for.
        place: As in `load_target`.
        taps: Overrides the checkpoint's: j is the stream after j layers, -1 the normed end.
        like: For a class of your own, an instance built as the saved one was. It is left as it
            is, and the result is a copy with the saved arrays.

    Returns:
        The drafter, and notes on what it borrows and taps and on what the loader chose.

    Raises:
        CheckpointError: The checkpoint is missing, damaged, unsupported or for another target.

    >>> import tempfile
    >>> from specdec import save_drafter
    >>> from specdec.testing import tiny_drafter, tiny_target
    >>> target = tiny_target()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_drafter(tiny_drafter("eagle3", target), target, folder).is_dir()
    ...     drafter, notes = load_drafter(folder, target)
    True
    >>> drafter.taps, notes[0]
    ((0, 1, 2), 'EAGLE-3')
    """
    if like is not None and not isinstance(like, Drafter):
        raise CheckpointError(f"like must be an instance of a Drafter, not {like!r}")
    found = find(source)
    check_drafter_config(found.folder, target.config, taps, like)
    folder = found.fetch_weights()
    reading = _reading(folder, target.config, taps)
    reading.tensors = read_tensors(folder, reading.config, lambda name: name not in _TARGETS_COPIES)
    method = _method(reading)
    if method == "own" and like is not None:
        own.check(reading, like)
        return own.filled(like, reading, folder, place), reading.notes

    if method == "model":
        drafter: Drafter = _small_model(folder, reading, target, place)
    else:
        settings = read_method(reading, method)
        build = partial(CLASSES[type(settings)], settings, dtype=target.dtype)
        names = spelling(reading, method)
        drafter = fill(build, reading.tensors, where=folder, place=place, spelling=names)
    if like is not None and type(like) is not type(drafter):
        raise CheckpointError(f"{folder} holds {type(drafter).__name__}, not {type(like).__name__}")
    config = reading.config
    verifier = config.section("speculators_config").section("verifier")
    if name := verifier.text("name_or_path", config.text("target_model_name_or_path", "")):
        reading.notes.append(f"was trained for {name if name.isprintable() else ascii(name)}")
    return drafter, reading.notes


def check_configs(target: Source, drafter: Source | None = None) -> None:
    """Refuses a target or a drafter whose config rules it out, and fetches no weight to do so.

    >>> check_configs("./nowhere")
    Traceback (most recent call last):
    specdec.errors.CheckpointError: the folder ./nowhere does not exist
    """
    model = read_target_config(find(target).folder)
    if drafter is not None:
        check_drafter_config(find(drafter).folder, model)


def check_drafter_config(
    folder: Path,
    target: TargetConfig,
    taps: Sequence[int] | None = None,
    like: Drafter | None = None,
) -> None:
    """Refuses all that the config alone shows to be wrong, so that no weight need be fetched."""
    reading = _reading(folder, target, taps)
    if (method := identify(reading)) == "model":  # or an original EAGLE: only its tensors tell
        _check_vocabulary(reading)
    elif _method(reading) == "own":
        check_target(reading)
        own.check(reading, like)
    else:
        read_method(reading, method)


def _reading(folder: Path, target: TargetConfig, taps: Sequence[int] | None) -> Reading:
    chosen = None if taps is None else tuple(taps)
    return Reading(flattened(read_config(folder)), {}, target, chosen)


def _method(reading: Reading) -> str:
    method = identify(reading)
    if reading.taps is not None and method in ("eagle", "mtp", "assistant", "model", "own"):
        raise reading.config.error("taps can be chosen only for EAGLE-3, DFlash and DSpark")
    return method


def _check_vocabulary(reading: Reading) -> None:
    size, target_size = reading.config.size("vocab_size"), reading.target.vocab_size
    # Sizes of one family pad the same vocabulary to slightly different lengths.
    if abs(size - target_size) > target_size // 100:
        reading.expect("vocabulary size", size, target_size)


def _small_model(folder: Path, reading: Reading, target: Target, place: Place | None) -> Drafter:
    model = load_target(folder, dtype=target.dtype, place=place)
    small, sizes = model.config, {model.config.vocab_size, target.config.vocab_size}
    reading.notes.append(f"a {small.depth}-layer {small.family} model, which borrows nothing")
    if len(sizes) > 1:
        reading.notes.append(f"drafts from the {min(sizes)} token ids that both models have")
    return ModelDrafter(model)
