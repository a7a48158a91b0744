"""A checkpoint folder's config, and the writing of a whole folder."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any, Literal

import jax
import numpy as np

from specdec.checkpoints.multimodal import text_config
from specdec.checkpoints.safetensor import lacks_checksums, write_safetensors
from specdec.checkpoints.schemes import check_modelopt, read_scheme
from specdec.checkpoints.source import TOKENIZER_FILES, Source
from specdec.errors import CheckpointError
from specdec.families.keys.json_config import JsonConfig
from specdec.families.keys.mla import LATENT_EPS

FORMAT_VERSION = 2
"""Of the `specdec` block in the configs written here. Raise it when a reader must know more."""

type Kind = Literal["drafter", "target"]

_CONFIG, _WEIGHTS, _STAGING = "config.json", "model.safetensors", ".writing-"
_SEALED = "specdec_only"
_COMPANIONS = {"drafter": ["state", "answers", "skipped.txt"], "target": TOKENIZER_FILES}
"""What may be there before the checkpoint is: a training run's files, or a tokenizer."""


def read_config(folder: Path) -> JsonConfig:
    config = JsonConfig.read(folder / _CONFIG)
    version = config.section("specdec").size("version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise config.error(
            f"written in specdec's format {version}, but this release reads only up to "
            f"{FORMAT_VERSION}; upgrade specdec-jax"
        )
    if _SEALED in config:
        config = config.section(_SEALED).under({"specdec": config.section("specdec").values})
    config = text_config(config)
    decoders = config, config.section("transformer_layer_config")
    if version == 1 and any("kv_lora_rank" in decoder for decoder in decoders):
        config = config.over({LATENT_EPS: 1e-6})  # which that format took for every family
    if (path := folder / "hf_quant_config.json").exists():  # where ModelOpt states it
        check_modelopt(JsonConfig.read(path))
    read_scheme(config)
    return config


def sealed(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config that no other engine recognises, for a drafter that one would misread."""
    inner = {key: value for key, value in config.items() if key != "specdec"}
    outer = {"architectures": ["SpecdecDrafter"], "model_type": "specdec"}
    return outer | {"specdec": config["specdec"], _SEALED: inner}


def check_writable(folder: Source, kind: Kind = "drafter", *, beside: Collection[str] = ()) -> Path:
    """Refuses a folder unless it is new, empty, or holds a checkpoint of this kind from specdec.

    Hidden files do not count, nor those of a training run, nor the names in `beside`. Nothing is
    written, so this can be called before any work.

    >>> check_writable("not-there-yet").exists()
    False
    """
    folder = Path(folder).expanduser()
    try:
        nearest = next(x for x in (folder, *folder.absolute().parents) if os.path.lexists(x))
        if not nearest.is_dir():
            raise CheckpointError(f"cannot save in {folder}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise CheckpointError(f"cannot save in {folder}: {nearest} is not writable")
        names = sorted(os.listdir(folder)) if nearest == folder else []
    except OSError as error:
        raise CheckpointError(f"cannot save in {folder}: {error.strerror}") from error
    if _CONFIG in names:
        found = _other_checkpoint(folder, kind)
    else:
        known = [".*", "lost+found", *_COMPANIONS[kind]]
        others = (name for name in names if name == _WEIGHTS or name not in beside)
        found = next((x for x in others if not any(fnmatch(x, one) for one in known)), None)
    if found:
        raise CheckpointError(
            f"{folder} holds {found}, and a {kind} may overwrite only a {kind} that specdec saved; "
            "choose a new or empty folder"
        )
    return folder


def _other_checkpoint(folder: Path, kind: Kind) -> str | None:
    try:
        ours = JsonConfig.read(folder / _CONFIG).section("specdec")
        version = ours.size("version")
    except CheckpointError:
        return f"another program's {_CONFIG}"
    if (saved := "drafter" if "target_family" in ours else "target") != kind:
        return f"a {saved}"
    if version > FORMAT_VERSION:
        return f"a {saved} from a later release"
    # A library that fine-tunes a model copies its config, and this block with it.
    if version > 1 and lacks_checksums(folder / _WEIGHTS):
        return f"another program's {_WEIGHTS}"
    return None


def write_folder(folder: Path, config: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> Path:
    """Writes `config.json` and `model.safetensors`, and leaves the folder's other files alone.

    Both are complete on disk before either replaces an older one. Only process 0 writes.
    `folder` is what `check_writable` returned.
    """
    if jax.process_index() != 0:
        return folder
    ours = {"version": FORMAT_VERSION, **config.get("specdec", {})}
    text = (json.dumps({**config, "specdec": ours}, indent=2, sort_keys=True) + "\n").encode()
    settings, weights = folder / _CONFIG, folder / _WEIGHTS
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for left in folder.glob(_STAGING + "?" * 8):  # by a process that was killed
            shutil.rmtree(left)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
            with _staged(weights, staging) as file:
                write_safetensors(file, tensors)
            with _staged(settings, staging) as file:
                file.write(text)
            # A stop between the two renames must not pair old weights with a different config.
            if settings.exists() and settings.read_bytes() != text:
                weights.unlink(missing_ok=True)
            for path in (settings, weights):
                with _writing(path):
                    Path(staging, path.name).replace(path)
    return folder


@contextmanager
def _staged(path: Path, staging: str) -> Iterator[IO[bytes]]:
    with _writing(path), Path(staging, path.name).open("wb") as file:
        yield file
        file.flush()
        os.fsync(file)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror or error}") from error
