"""A checkpoint folder's config, and the writing of a whole folder."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from specdec.checkpoints.source import Source
from specdec.errors import CheckpointError
from specdec.families.keys.json_config import JsonConfig

FORMAT_VERSION = 1
"""Of the `specdec` block in the configs written here. Raise it when a reader must know more."""


def read_config(folder: Path) -> JsonConfig:
    config = JsonConfig.read(folder / "config.json")
    version = config.section("specdec").size("version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise config.error(
            f"written in specdec's format {version}, but this release reads only up to "
            f"{FORMAT_VERSION}; upgrade specdec-jax"
        )
    return config


def write_folder(folder: Source, config: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> Path:
    """Writes `config.json` and `model.safetensors`, and leaves the folder's other files alone.

    Both are complete on disk before either replaces an older one. Only process 0 writes.
    """
    folder = Path(folder).expanduser()
    if jax.process_index() != 0:
        return folder
    ours = {"version": FORMAT_VERSION, **config.get("specdec", {})}
    text = (json.dumps({**config, "specdec": ours}, indent=2, sort_keys=True) + "\n").encode()
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as staging:
            weights, settings = Path(staging, "model.safetensors"), Path(staging, "config.json")
            safetensors.numpy.save_file(tensors, weights, metadata={"format": "pt"})
            settings.write_bytes(text)
            weights.chmod(settings.stat().st_mode)  # safetensors makes its files private
            for path in (weights, settings):
                with path.open("rb+") as file:
                    os.fsync(file)
            # A stop between the two renames must not pair new weights with a different config.
            old = folder / settings.name
            if old.exists() and old.read_bytes() != text:
                old.unlink()
            for path in (weights, settings):
                path.replace(folder / path.name)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot write a checkpoint to {folder}: {error}") from error
    return folder
